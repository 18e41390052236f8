// GRU and LSTM cells, as in corral/policy/torch/memory.py. A step has too few sequences to fill a block, so
// cells keep each sample's numbers together, and their vectors run along the units.
#pragma once

#include <vector>

#include "matmul.hpp"
#include "panel.hpp"

namespace corral {

// Stacked cells over flat parameters: per cell, a layer on its inputs and then one on its state. A layer has
// weights [inputs, gates * units], and then biases.
struct Memory {
  bool is_lstm;
  size_t inputs, units, layers;  // With no layers, there is no memory.

  size_t gates() const { return is_lstm ? 4 : 3; }
  size_t padded_units() const { return round_up(units, kLanes); }
  size_t inputs_of(size_t layer) const { return layer == 0 ? inputs : units; }
  size_t cell_width() const { return is_lstm ? 2 * units : units; }
  size_t width() const { return layers * cell_width(); }  // Of the whole state.
  size_t offset(size_t layer) const {
    size_t rows = 0;
    for (size_t before = 0; before < layer; ++before) rows += inputs_of(before) + units + 2;
    return rows * gates() * units;
  }
  size_t size() const { return offset(layers); }
};

// Rows of numbers that start as zeros, each on cache lines of its own.
class Table {
 public:
  // An odd number of lines keeps the rows out of each other's cache sets.
  Table(size_t rows, size_t width)
      : stride((divide_up(width, kLine) | 1) * kLine), buffer_(Buffer::zeros(rows * stride)) {}

  float* operator[](size_t row) const { return buffer_.data() + row * stride; }

  const size_t stride;

 private:
  static constexpr size_t kLine = 16;
  Buffer buffer_;
};

// Consecutive rows of a table.
struct Rows {
  size_t first, count;

  size_t end() const { return first + count; }
};

// One of a cell's two layers. Its biases are the weights of one more input, which is always 1.
//
// Both layers add to the same four sums for each unit. A GRU has three gates, but keeps apart what its two
// layers say of the last.
class GateLayer {
 public:
  static constexpr size_t kSums = 4;

  GateLayer(const Memory& memory, size_t layer, bool is_on_state, size_t samples)
      : width(is_on_state ? memory.units : memory.inputs_of(layer)),
        offset(memory.offset(layer) +
               is_on_state * (memory.inputs_of(layer) + 1) * memory.gates() * memory.units),
        inputs(samples, width + 1),
        memory_(memory),
        is_on_state_(is_on_state),
        needs_padding_(memory.units != memory.padded_units()),
        padded_(needs_padding_ ? width + 1 : 0, memory.gates() * memory.padded_units()) {
    for (size_t sample = 0; sample < samples; ++sample) inputs[sample][width] = 1.f;
  }

  // Where a gate's sums start in a sample's row of them.
  size_t place(size_t gate) const { return (has_own_sums(gate) ? gate + 1 : gate) * memory_.padded_units(); }

  // To be called whenever the weights of these inputs have changed.
  void take_weights(const float* parameters, Rows changed) const {
    const size_t gates = memory_.gates(), units = memory_.units;
    for (size_t input = changed.first; needs_padding_ && input < changed.end(); ++input) {
      for (size_t gate = 0; gate < gates; ++gate) {
        std::copy_n(parameters + offset + (input * gates + gate) * units, units,
                    padded_[input] + gate * memory_.padded_units());
      }
    }
  }

  // An input's weights [gates, padded units].
  const float* weights(const float* parameters, size_t input) const {
    return (needs_padding_ ? padded_[0] : parameters + offset) + input * weights_stride();
  }

  // The layer on the inputs comes first, and starts the sums.
  void add_to(const Table& sums, const float* parameters, Rows samples) const {
    const size_t units = memory_.padded_units();
    for (size_t gate = 0; gate < memory_.gates(); ++gate) {
      multiply({inputs[samples.first], inputs.stride, 1, weights(parameters, 0) + gate * units,
                weights_stride(), sums[samples.first] + place(gate), sums.stride, width + 1, nullptr,
                is_on_state_ && !has_own_sums(gate)},
               samples.count, units);
    }
  }

  const size_t width;
  const size_t offset;  // Among the memory's parameters.
  Table inputs;

 private:
  bool has_own_sums(size_t gate) const { return is_on_state_ && !memory_.is_lstm && gate == 2; }
  size_t weights_stride() const { return needs_padding_ ? padded_.stride : memory_.gates() * memory_.units; }

  const Memory& memory_;
  bool is_on_state_, needs_padding_;
  Table padded_;  // A copy of the weights in which each gate fills whole vectors.
};

// What a cell remembers of one sequence. Only an LSTM has `contents`.
struct CellState {
  const float *outputs, *contents;
};

// One cell, with all that its steps back need to know of `samples` steps forward.
class Cell {
 public:
  Cell(const Memory& memory, size_t layer, size_t samples)
      : on_inputs(memory, layer, false, samples),
        on_state(memory, layer, true, samples),
        sums(samples, GateLayer::kSums * memory.padded_units()),
        memory_(memory),
        units_(memory.padded_units()),
        contents_before_(memory.is_lstm ? samples : 0, units_),
        after_(samples, memory.is_lstm ? 2 * units_ : units_),
        layer_(layer) {}

  // Its part of a memory's whole state.
  CellState within(const float* state) const {
    const float* own = state + layer_ * memory_.cell_width();
    return {own, own + memory_.units};
  }

  // Sets what a sample's step reads. An episode that `starts` has a state of zeros.
  void prepare(size_t sample, const float* inputs, CellState before, bool starts) const {
    auto take = [&](const float* from, float* to) {
      starts ? std::fill_n(to, memory_.units, 0.f) : std::copy_n(from, memory_.units, to);
    };
    std::copy_n(inputs, on_inputs.width, on_inputs.inputs[sample]);
    take(before.outputs, on_state.inputs[sample]);
    if (memory_.is_lstm) take(before.contents, contents_before_[sample]);
  }

  // Takes the prepared steps, and leaves the gates in `sums`.
  void step(const float* parameters, Rows samples) const {
    on_inputs.add_to(sums, parameters, samples);
    on_state.add_to(sums, parameters, samples);
    for (size_t sample = samples.first; sample < samples.end(); ++sample)
      memory_.is_lstm ? lstm(sample) : gru(sample);
  }

  CellState after(size_t sample) const { return {after_[sample], after_[sample] + units_}; }

  // Turns a sample's gates into the gradient by its `sums`. `by_state` [2, padded units] is the gradient by
  // the state after the step. It becomes that by the state before, but for what comes through `on_state`.
  void step_back(size_t sample, float* by_state) const {
    memory_.is_lstm ? through_lstm(sample, by_state) : through_gru(sample, by_state);
  }

  GateLayer on_inputs, on_state;
  Table sums;

 private:
  // parts[index] is one vector of a row's `index`th stretch of units.
  struct Parts {
    float* data;
    size_t units;

    Strip::Stored& operator[](size_t index) const {
      return *reinterpret_cast<Strip::Stored*>(data + index * units);
    }
  };
  enum GruSum { kReset, kKeep, kCandidate, kFeedback };
  enum LstmSum { kAdmit, kRetain, kProposal, kEmit };
  enum StatePart { kOutputs, kContents };

  static Vector sigmoid(Vector x) { return 1.f / (1.f + exp(-x)); }

  void gru(size_t sample) const {
    float *own = sums[sample], *before = on_state.inputs[sample], *after = after_[sample];
    for (size_t unit = 0, units = units_; unit < units; unit += kLanes) {
      const Parts gates{own + unit, units};
      const Vector reset = gates[kReset] = sigmoid(gates[kReset]);
      const Vector keep = gates[kKeep] = sigmoid(gates[kKeep]);
      const Vector candidate = gates[kCandidate] = tanh(gates[kCandidate] + reset * gates[kFeedback]);
      store(after + unit, candidate + keep * (load(before + unit) - candidate));
    }
  }

  void through_gru(size_t sample, float* by_state) const {
    float *own = sums[sample], *before = on_state.inputs[sample];
    for (size_t unit = 0, units = units_; unit < units; unit += kLanes) {
      const Parts gates{own + unit, units};
      const Vector reset = gates[kReset], keep = gates[kKeep], candidate = gates[kCandidate];
      const Vector by_output = load(by_state + unit), by_candidate = by_output * (1.f - keep);
      const Vector by_sum = by_candidate * (1.f - candidate * candidate);
      gates[kReset] = by_sum * gates[kFeedback] * reset * (1.f - reset);
      gates[kKeep] = by_candidate * (load(before + unit) - candidate) * keep;
      gates[kCandidate] = by_sum;
      gates[kFeedback] = by_sum * reset;
      store(by_state + unit, by_output * keep);
    }
  }

  void lstm(size_t sample) const {
    float *own = sums[sample], *before = contents_before_[sample], *results = after_[sample];
    for (size_t unit = 0, units = units_; unit < units; unit += kLanes) {
      const Parts gates{own + unit, units}, after{results + unit, units};
      const Vector admit = gates[kAdmit] = sigmoid(gates[kAdmit]);
      const Vector retain = gates[kRetain] = sigmoid(gates[kRetain]);
      const Vector proposal = gates[kProposal] = tanh(gates[kProposal]);
      const Vector emit = gates[kEmit] = sigmoid(gates[kEmit]);
      const Vector contents = after[kContents] = retain * load(before + unit) + admit * proposal;
      after[kOutputs] = emit * tanh(contents);
    }
  }

  void through_lstm(size_t sample, float* by_state) const {
    float *own = sums[sample], *before = contents_before_[sample], *results = after_[sample];
    for (size_t unit = 0, units = units_; unit < units; unit += kLanes) {
      const Parts gates{own + unit, units}, after{results + unit, units}, slopes{by_state + unit, units};
      const Vector admit = gates[kAdmit], retain = gates[kRetain], proposal = gates[kProposal];
      const Vector emit = gates[kEmit], shown = tanh(after[kContents]), by_output = slopes[kOutputs];
      const Vector by_contents = slopes[kContents] + by_output * emit * (1.f - shown * shown);
      gates[kAdmit] = by_contents * proposal * admit * (1.f - admit);
      gates[kRetain] = by_contents * load(before + unit) * retain * (1.f - retain);
      gates[kProposal] = by_contents * admit * (1.f - proposal * proposal);
      gates[kEmit] = by_output * shown * emit * (1.f - emit);
      slopes[kOutputs] = Vector{};
      slopes[kContents] = by_contents * retain;
    }
  }

  const Memory& memory_;
  size_t units_;  // With their padding.
  Table contents_before_, after_;
  size_t layer_;
};

inline std::vector<Cell> cells_of(const Memory& memory, size_t samples) {
  std::vector<Cell> cells;
  cells.reserve(memory.layers);
  for (size_t layer = 0; layer < memory.layers; ++layer) cells.emplace_back(memory, layer, samples);
  return cells;
}

}  // namespace corral
