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
  InferenceRunner(const InferenceTask& task, size_t)
      : task_(task), inputs_(task.mlp.inputs(), kBlock), forward_(task.mlp, kBlock) {}

  void run(size_t job, Team) const {
    const size_t inputs = task_.mlp.inputs(), outputs = task_.mlp.outputs();
    const size_t end = std::min(task_.rows, (job + 1) * InferenceTask::kRowsPerJob);
    for (size_t row = job * InferenceTask::kRowsPerJob, count; row < end; row += count) {
      const size_t member = task_.members[row];
      for (count = 1; count < kBlock && row + count < end && task_.members[row + count] == member;) ++count;
      const Span span{0, count};
      inputs_.at(0).gather(inputs, span, task_.features + row * inputs);
      forward_.run(task_.parameters + member * task_.mlp.size(), inputs_, span);
      const Strip result = forward_.outputs().at(0);
      for (size_t column = 0; column < count; ++column) {
        for (size_t output = 0; output < outputs; ++output) {
          task_.outputs[(row + column) * outputs + output] = result.row(output)[column];
        }
      }
    }
  }

 private:
  const InferenceTask& task_;
  const Panel inputs_;
  const Forward forward_;
};

}  // namespace corral
