// A network that learns. Its gradient is found in two phases: threads first divide the samples, to find each
// one's deltas, and then the parameters, each of which sums over all samples in their order.
#pragma once

#include "mlp.hpp"
#include "threads.hpp"

namespace corral {

// The weights of some of a layer's inputs. A layer's last tile also has its biases.
struct Tile {
  size_t offset, size;  // Among the network's parameters.
  size_t number, layer, first_input, inputs;
};

class Network {
 public:
  // `kept_samples` is for a forward pass that is made well before the backward pass: the size of the batch.
  Network(const Mlp& mlp, size_t team_size, size_t kept_samples = 0)
      : forward(mlp, std::max(Team::wave(team_size), kept_samples)),
        backward(forward, Team::wave(team_size)),
        tiles(tiles_of(mlp)),
        mlp_(mlp),
        wave_(Team::wave(team_size)),
        gradient_(Buffer::zeros(mlp.size())) {
    for (size_t layer = 0; layer < mlp.layers(); ++layer) transposed_.emplace_back(wave_ * stride(layer));
  }
  Network(const Network&) = delete;

  // Adds a batch's gradient to `gradient`. loss(span) must leave the forward pass on `inputs` in `forward`,
  // and fill `backward.by_outputs()`. on_tile(tile) is called once a tile's gradient is whole, and may change
  // its parameters. on_deltas(span) is called once a span has been through `backward`.
  template <class Loss, class OnTile, class OnDeltas = void (*)(Span)>
  void differentiate(
      Team team, const float* parameters, const Panel& inputs, size_t samples, Loss loss, OnTile on_tile,
      OnDeltas on_deltas = [](Span) {}) const {
    for (size_t first = 0; first < samples; first += team.wave()) {
      const size_t end = std::min(first + team.wave(), samples);
      team.each_span(first, end, [&](Span span) {
        loss(span);
        backward.run(parameters, span, [&](size_t layer) { transpose_deltas(layer, span); });
        on_deltas(span);
      });
      team.each_stretch(tiles, [&](const Tile& tile) {
        for (size_t block = first; block < end; block += kBlock) {
          add_gradient(tile, inputs, Span{block, std::min(kBlock, end - block)});
        }
        if (end == samples) on_tile(tile);
      });
    }
  }

  float* gradient(const Tile& tile) const { return gradient_.data() + tile.offset; }

  const Forward forward;
  const Backward backward;
  const std::vector<Tile> tiles;

 private:
  // A tile's gradient fits in the first-level cache, and is still there for the optimiser.
  static std::vector<Tile> tiles_of(const Mlp& mlp) {
    constexpr size_t kFewestInputs = 24, kUsualSize = 2048;
    std::vector<Tile> tiles;
    for (size_t layer = 0; layer < mlp.layers(); ++layer) {
      const size_t inputs = mlp.sizes[layer], units = mlp.sizes[layer + 1];
      const size_t height = round_up(divide_up(kUsualSize, units), kFewestInputs);
      for (size_t first = 0; first < inputs; first += height) {
        const size_t own = std::min(height, inputs - first);
        tiles.push_back({mlp.offset(layer) + first * units, own * units, tiles.size(), layer, first, own});
      }
      tiles.back().size += units;
    }
    return tiles;
  }

  // A layer's units that fill whole vectors. Their weights' gradient is a product with the transposed deltas.
  size_t wide_units(size_t layer) const { return mlp_.sizes[layer + 1] / kLanes * kLanes; }

  // The extra vector keeps the samples of a wide layer out of each other's cache sets.
  size_t stride(size_t layer) const { return wide_units(layer) + kLanes; }

  float* transposed(size_t layer, Span span) const {
    return transposed_[layer].data() + span.first % wave_ * stride(layer);
  }

  void transpose_deltas(size_t layer, Span span) const {
    const Strip deltas = backward.deltas(layer).at(span.first);
    const size_t units = wide_units(layer), columns = span.columns(), step = stride(layer);
    float* to = transposed(layer, span);
    for (size_t unit = 0; unit < units; unit += kLanes) {
      for (size_t column = 0; column < columns; column += kLanes) {
        transpose([=](size_t lane) { return deltas.row(unit + lane) + column; }, to + column * step + unit,
                  step);
      }
    }
  }

  void add_gradient(const Tile& tile, const Panel& network_inputs, Span block) const {
    const size_t layer = tile.layer, units = mlp_.sizes[layer + 1], wide = wide_units(layer);
    const size_t columns = block.columns(), step = stride(layer);
    const Panel& layer_inputs = layer == 0 ? network_inputs : forward.after(layer - 1);
    const Strip inputs = layer_inputs.at(block.first).from_row(tile.first_input);
    const Strip deltas = backward.deltas(layer).at(block.first);
    const float* by_sample = transposed(layer, block);
    float *weights = gradient(tile), *biases = weights + tile.inputs * units;

    multiply({inputs.data, kBlock, 1, by_sample, step, weights, units, columns, nullptr, true}, tile.inputs,
             wide);
    for (size_t unit = wide; unit < units; ++unit) {
      for (size_t input = 0; input < tile.inputs; ++input) {
        weights[input * units + unit] += dot(inputs.row(input), deltas.row(unit), columns);
      }
    }
    if (tile.size == tile.inputs * units) return;

    for (size_t unit = 0; unit < wide; unit += kLanes) {
      Vector even{}, odd{};
      for (size_t column = 0; column < columns; column += 2) {
        even += load(by_sample + column * step + unit);
        odd += load(by_sample + (column + 1) * step + unit);
      }
      store(biases + unit, load(biases + unit) + even + odd);
    }
    for (size_t unit = wide; unit < units; ++unit) {
      Vector total{};
      for (size_t column = 0; column < columns; column += kLanes) total += load(deltas.row(unit) + column);
      biases[unit] += sum(total);
    }
  }

  static float dot(const float* left, const float* right, size_t count) {
    Vector total{};
    for (size_t at = 0; at < count; at += kLanes) total += load(left + at) * load(right + at);
    return sum(total);
  }

  const Mlp& mlp_;
  size_t wave_;
  Buffer gradient_;
  std::vector<Buffer> transposed_;  // For each layer, its deltas as [sample, unit].
};

}  // namespace corral
