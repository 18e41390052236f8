// Forward passes for rows that belong to different members.
#pragma once

#include "mlp.hpp"
#include "threads.hpp"

namespace corral {

struct InferenceTask {
  static constexpr size_t kRowsPerJob = 1024;
  Mlp mlp;
  const float* parameters;  // [members, mlp.size()]
  size_t rows;
  std::vector<size_t> members;  // [rows]
  const float* features;        // [rows, inputs]
  float* outputs;               // [rows, outputs]
};

class InferenceRunner {
 public:
  explicit InferenceRunner(const InferenceTask& task) : task_(task), forward_(task.mlp) {}

  void run(size_t job, Team) {
    const size_t inputs = task_.mlp.inputs(), outputs = task_.mlp.outputs();
    const size_t end = std::min(task_.rows, (job + 1) * InferenceTask::kRowsPerJob);
    for (size_t row = job * InferenceTask::kRowsPerJob, count; row < end; row += count) {
      const size_t member = task_.members[row];
      for (count = 1; count < kBlock && row + count < end && task_.members[row + count] == member;) ++count;
      forward_.input().gather(0, inputs, count, task_.features + row * inputs);
      const Panel& result = forward_.run(task_.parameters + member * task_.mlp.size(), count);
      for (size_t column = 0; column < count; ++column) {
        for (size_t output = 0; output < outputs; ++output) {
          task_.outputs[(row + column) * outputs + output] = result.row(output)[column];
        }
      }
    }
  }

 private:
  const InferenceTask& task_;
  Forward forward_;
};

}  // namespace corral
