// Forward passes for rows that belong to different members.
#pragma once

#include "cells.hpp"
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

// A memory's steps through one sequence for each row.
struct RememberingTask {
  static constexpr size_t kRowsPerJob = 24;
  Memory memory;
  const float* parameters;  // [members, memory.size()]
  size_t rows, steps;
  size_t feature_width;
  std::vector<size_t> members;  // [rows]
  const float* features;        // [rows, steps, feature_width]. The memory reads the first of them.
  const uint8_t* starts;        // [rows, steps] where an episode starts. Null if none does.
  const float* first_states;    // [rows, memory.width()]
  float* states;                // [rows, steps, memory.width()] after each step.
  float* inputs;                // [rows, steps, memory.units + feature_width]: its outputs, and the features.
};

class RememberingRunner {
  using Task = RememberingTask;

 public:
  RememberingRunner(const Task& task, size_t)
      : task_(task), cells_(cells_of(task.memory, std::min(task.rows, Task::kRowsPerJob))) {}

  void run(size_t job, Team) {
    const size_t end = std::min(task_.rows, (job + 1) * Task::kRowsPerJob);
    for (size_t row = job * Task::kRowsPerJob, count; row < end; row += count) {
      for (count = 1; row + count < end && task_.members[row + count] == task_.members[row];) ++count;
      take_weights(task_.parameters + task_.members[row] * task_.memory.size());
      for (size_t step = 0; step < task_.steps; ++step) take_step({row, count}, step);
    }
  }

 private:
  void take_weights(const float* parameters) {
    if (std::exchange(parameters_, parameters) == parameters) return;
    for (const Cell& cell : cells_) {
      for (const GateLayer* layer : {&cell.on_inputs, &cell.on_state})
        layer->take_weights(parameters, {0, layer->width + 1});
    }
  }

  void take_step(Rows rows, size_t step) const {
    const size_t width = task_.memory.width();
    for (size_t layer = 0; layer < cells_.size(); ++layer) {
      const Cell& cell = cells_[layer];
      for (size_t own = 0; own < rows.count; ++own) {
        const size_t row = rows.first + own, at = row * task_.steps + step;
        const float* features = task_.features + at * task_.feature_width;
        cell.prepare(own, layer == 0 ? features : cells_[layer - 1].after(own).outputs,
                     step == 0 ? cell.within(task_.first_states + row * width) : cell.after(own),
                     task_.starts && task_.starts[at]);
      }
      cell.step(parameters_, {0, rows.count});
    }
    for (size_t own = 0; own < rows.count; ++own) write_results(own, (rows.first + own) * task_.steps + step);
  }

  void write_results(size_t own, size_t at) const {
    const size_t units = task_.memory.units, features = task_.feature_width;
    float *state = task_.states + at * task_.memory.width(), *inputs = task_.inputs + at * (units + features);
    for (const Cell& cell : cells_) {
      state = std::copy_n(cell.after(own).outputs, units, state);
      if (task_.memory.is_lstm) state = std::copy_n(cell.after(own).contents, units, state);
    }
    std::copy_n(cells_.back().after(own).outputs, units, inputs);
    std::copy_n(task_.features + at * features, features, inputs + units);
  }

  const Task& task_;
  const std::vector<Cell> cells_;
  const float* parameters_ = nullptr;  // Of the member in hand.
};

}  // namespace corral
