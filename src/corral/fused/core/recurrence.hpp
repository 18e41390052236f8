// A memory that learns, by back-propagation through time. As for a `Network`, threads first divide the
// sequences, and then the parameters, each of which sums over all samples in their order.
#pragma once

#include "cells.hpp"
#include "network.hpp"

namespace corral {

// How a batch holds its samples: the first step of each sequence, then the second of each, and so on.
struct Sequences {
  size_t count, steps;

  size_t samples() const { return count * steps; }
  size_t sample(size_t sequence, size_t step) const { return step * count + sequence; }
};

// What a memory reads of a sample: its features, the whole state before it, and whether an episode starts.
struct Moment {
  const float *features, *state;
  bool starts;
};

class Recurrence {
 public:
  // So many networks read the outputs, and each gives a gradient by them.
  static constexpr size_t kReaders = 2;

  // No batch is larger than `largest`.
  Recurrence(const Memory& memory, Sequences largest)
      : memory_(memory),
        cells_(cells_of(memory, largest.samples())),
        starts_(largest.samples()),
        by_outputs_{{largest.samples() + kLanes, memory.units}, {largest.samples() + kLanes, memory.units}},
        gradient_(memory.size()) {
    for (const Cell& cell : cells_) {
      by_state_.emplace_back(largest.count, 2 * memory.padded_units());
      add_layer(cell, cell.on_inputs, &cell != &cells_.front());
      add_layer(cell, cell.on_state, true);
    }
  }
  Recurrence(const Recurrence&) = delete;

  // To be called whenever a tile's parameters have changed, and before the first batch.
  void take_weights(const float* parameters, const Tile& tile) const {
    const Layer& layer = layers_[tile.layer];
    layer.gates.take_weights(parameters, {tile.first_input, tile.inputs});
    if (!layer.passes_gradient) return;
    const size_t end = std::min(tile.first_input + tile.inputs, layer.gates.width);
    for (size_t input = tile.first_input; input < end; input += kLanes) {
      const float* rows[kLanes];  // The last stands in for the padding.
      for (size_t lane = 0; lane < kLanes; ++lane)
        rows[lane] = layer.gates.weights(parameters, std::min(input + lane, end - 1));
      for (size_t sum = 0; sum < memory_.gates() * memory_.padded_units(); sum += kLanes) {
        transpose([&](size_t lane) { return rows[lane] + sum; }, layer.transposed[sum] + input,
                  layer.transposed.stride);
      }
    }
  }

  // The forward pass. moment_of(sample) gives a `Moment`.
  template <class Locate>
  void unroll(Team team, const float* parameters, Sequences batch, Locate moment_of) const {
    each_group(team, batch, [&](Rows group) {
      for (size_t step = 0; step < batch.steps; ++step) {
        const Rows samples{batch.sample(group.first, step), group.count};
        for (size_t layer = 0; layer < cells_.size(); ++layer) {
          const Cell& cell = cells_[layer];
          for (size_t sample = samples.first; sample < samples.end(); ++sample) {
            const Moment moment = moment_of(sample);
            starts_[sample] = moment.starts;
            cell.prepare(sample, layer == 0 ? moment.features : cells_[layer - 1].after(sample).outputs,
                         step == 0 ? cell.within(moment.state) : cell.after(sample - batch.count),
                         moment.starts);
          }
          cell.step(parameters, samples);
        }
      }
    });
  }

  const float* outputs(size_t sample) const { return cells_.back().after(sample).outputs; }

  // Keeps a reader's gradient by the outputs, which has a row for each padded unit. No result reads padding.
  void take_gradient(size_t reader, Strip by_outputs, Span span) const {
    const Table& table = by_outputs_[reader];
    for (size_t column = 0; column < span.columns(); column += kLanes) {
      for (size_t unit = 0; unit < memory_.padded_units(); unit += kLanes) {
        transpose([=](size_t lane) { return by_outputs.row(unit + lane) + column; },
                  table[span.first + column] + unit, table.stride);
      }
    }
  }

  // Finds the batch's `gradient` from those taken. on_tile(tile) is called once a tile's is whole.
  template <class OnTile>
  void differentiate(Team team, Sequences batch, OnTile on_tile) const {
    each_group(team, batch, [&](Rows group) {
      for (size_t step = batch.steps; step-- > 0;) step_back(batch, group, step);
    });
    team.each_stretch(tiles_, [&](const Tile& tile) {
      find_gradient(tile, batch.samples());
      on_tile(tile);
    });
  }

  const std::vector<Tile>& tiles() const { return tiles_; }
  float* gradient(const Tile& tile) const { return gradient_.data() + tile.offset; }

 private:
  struct Layer {
    const Cell& cell;
    const GateLayer& gates;
    bool passes_gradient;  // Whether its inputs come from a cell.
    Table transposed;      // If so, its weights as [gates * padded units, inputs].
    Table gradient;        // [inputs + 1, gates * padded units]
  };

  // Here a tile counts the biases among its inputs.
  void add_layer(const Cell& cell, const GateLayer& gates, bool passes_gradient) {
    constexpr size_t kHeight = 16;  // A cache line of `transposed`, so that no two threads write to one.
    const size_t sums = memory_.gates() * memory_.units, padded = memory_.gates() * memory_.padded_units();
    for (size_t first = 0, own = 0; first <= gates.width; first += own) {
      own = first + kHeight < gates.width ? kHeight : gates.width + 1 - first;
      tiles_.push_back({gates.offset + first * sums, own * sums, tiles_.size(), layers_.size(), first, own});
    }
    layers_.push_back({cell, gates, passes_gradient, Table(passes_gradient ? padded : 0, gates.width),
                       Table(gates.width + 1, padded)});
  }

  // Runs work(group) for so few sequences at a time that a step's results are still in cache for the next.
  template <class Work>
  static void each_group(Team team, Sequences batch, Work work) {
    constexpr size_t kLargest = 24;
    team.each_share(batch.count, [&](size_t first, size_t end) {
      for (; first < end; first += kLargest) work(Rows{first, std::min(kLargest, end - first)});
    });
  }

  void step_back(Sequences batch, Rows group, size_t step) const {
    const size_t first = batch.sample(group.first, step), units = memory_.padded_units();
    for (size_t index = 0; index < group.count; ++index) {
      const size_t sequence = group.first + index, sample = first + index;
      if (step + 1 == batch.steps || starts_[sample + batch.count]) {
        for (const Table& by_state : by_state_) std::fill_n(by_state[sequence], 2 * units, 0.f);
      }
      float* by_outputs = by_state_.back()[sequence];
      const float *one = by_outputs_[0][sample], *other = by_outputs_[1][sample];
      for (size_t unit = 0; unit < units; unit += kLanes)
        store(by_outputs + unit, load(by_outputs + unit) + load(one + unit) + load(other + unit));
    }
    for (size_t layer = cells_.size(); layer-- > 0;) {
      for (size_t index = 0; index < group.count; ++index)
        cells_[layer].step_back(first + index, by_state_[layer][group.first + index]);
      if (layer > 0) pass_back(layers_[2 * layer], first, by_state_[layer - 1], group);
      if (step > 0) pass_back(layers_[2 * layer + 1], first, by_state_[layer], group);
    }
  }

  // Adds the gradient by a layer's inputs to the group's rows of `by_inputs`.
  void pass_back(const Layer& layer, size_t first_sample, const Table& by_inputs, Rows group) const {
    const Table& by_sums = layer.cell.sums;
    const size_t units = memory_.padded_units();
    for (size_t gate = 0; gate < memory_.gates(); ++gate) {
      multiply(
          {by_sums[first_sample] + layer.gates.place(gate), by_sums.stride, 1, layer.transposed[gate * units],
           layer.transposed.stride, by_inputs[group.first], by_inputs.stride, memory_.units, nullptr, true},
          group.count, units);
    }
  }

  void find_gradient(const Tile& tile, size_t samples) const {
    const Layer& layer = layers_[tile.layer];
    const Table &inputs = layer.gates.inputs, &by_sums = layer.cell.sums;
    const size_t gates = memory_.gates(), units = memory_.units, padded = memory_.padded_units();
    for (size_t first = 0; first < samples; first += kBlock) {
      for (size_t gate = 0; gate < gates; ++gate) {
        multiply(
            {inputs[first] + tile.first_input, 1, inputs.stride, by_sums[first] + layer.gates.place(gate),
             by_sums.stride, layer.gradient[tile.first_input] + gate * padded, layer.gradient.stride,
             std::min(kBlock, samples - first), nullptr, first > 0},
            tile.inputs, padded);
      }
    }
    for (size_t input = 0; input < tile.inputs; ++input) {
      for (size_t gate = 0; gate < gates; ++gate) {
        std::copy_n(layer.gradient[tile.first_input + input] + gate * padded, units,
                    gradient(tile) + (input * gates + gate) * units);
      }
    }
  }

  const Memory& memory_;
  const std::vector<Cell> cells_;
  std::vector<Layer> layers_;  // For each cell, that on its inputs and that on its state.
  std::vector<Tile> tiles_;
  mutable std::vector<uint8_t> starts_;
  const Table by_outputs_[kReaders];
  std::vector<Table> by_state_;  // For each cell, [sequence, 2 * padded units] at the step in hand.
  const Buffer gradient_;
};

}  // namespace corral
