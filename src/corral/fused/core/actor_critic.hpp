// An actor and a critic that learn from the minibatches of a fragment, whatever their losses. One half of a
// team trains each. Both read any memory's outputs before their features, and the whole team trains that.
#pragma once

#include <numeric>

#include "network.hpp"
#include "optimiser.hpp"
#include "policy_heads.hpp"
#include "recurrence.hpp"

namespace corral {

struct ActorCriticTask {
  // The columns have the order of `Samples` in Python.
  enum Sample { kLogProbability, kAdvantage, kTarget, kValid, kValue, kSampleWidth };

  Mlp actor, critic;
  Memory memory;
  std::vector<size_t> categories;  // The sizes of independent choices. Outputs after their logits are means.
  Population population;  // Each member: actor, a log standard deviation for each mean, critic, memory.
  int64_t* steps;         // [members]
  size_t count, epochs, minibatch;
  size_t sequence_steps;  // So many consecutive entries of `order` are one sequence. 1 without a memory.
  size_t feature_width;
  const float* features;         // [members, count, feature_width]. The actor reads the first of them.
  const float* critic_features;  // [members, count, critic.inputs() - memory.units]
  const float* states;           // [members, count, memory.width()] before each step.
  const uint8_t* starts;         // [members, count] where an episode starts.
  const float* actions;          // [members, count, action_width()]: the choices, then the continuous values.
  const float* masks;     // [members, count, logits()], with 0 for an illegal option. Null if there are none.
  const float* samples;   // [members, count, kSampleWidth]
  const uint32_t* order;  // [members, epochs, count]

  size_t logits() const { return std::accumulate(categories.begin(), categories.end(), size_t{0}); }
  size_t deviations() const { return actor.outputs() - logits(); }
  size_t action_width() const { return categories.size() + deviations(); }
  size_t policy_size() const { return actor.size() + deviations(); }
  size_t memory_offset() const { return policy_size() + critic.size(); }
};

enum Role { kActor, kCritic };

class ActorCritic {
  using Task = ActorCriticTask;

 public:
  struct Minibatch {
    size_t member;
    const float* parameters;
    const uint32_t* order;
    size_t size;
    Sequences sequences;
  };

  // What a loss reads and writes of one vector of samples.
  struct Strips {
    Strip outputs, samples;
    Strip by_outputs;
    Strip metrics;  // Each sample's share, summed over the minibatches.
  };

  ActorCritic(const Task& task, size_t team_size, size_t metrics, bool critic_trains_memory)
      : task_(task),
        metrics_(metrics),
        critic_trains_memory_(critic_trains_memory),
        sides_{{task, task.actor, 0, Team::larger_half(team_size), metrics},
               {task, task.critic, task.policy_size(), Team::larger_half(team_size), metrics}},
        actions_(task.action_width(), Team::wave(team_size)),
        masks_(task.masks ? task.logits() : 0, Team::wave(team_size)),
        memory_(task.memory.layers ? std::make_unique<Recurrence>(task.memory, sequences_in(task.minibatch))
                                   : nullptr),
        memory_norms_(memory_ ? memory_->tiles().size() : 0) {}

  // To be called before a member's first minibatch.
  void begin(Team team, size_t member) const {
    if (memory_) move_memory(team, task_.population[member], nullptr);
  }

  Minibatch minibatch(size_t member, size_t epoch, size_t start) const {
    const size_t size = std::min(task_.minibatch, task_.count - start);
    const uint32_t* order = task_.order + (member * task_.epochs + epoch) * task_.count + start;
    return {member, task_.population[member].parameters, order, size, sequences_in(size)};
  }

  // Finds the gradient. loss(side, span) must fill the side's `by_outputs`. One thread calls with_actor()
  // once the actor's losses are all known, for any other parameters, and gets their gradient's squared norm.
  template <class Loss, class WithActor>
  void differentiate(Team team, const Minibatch& batch, Loss loss, WithActor with_actor) const {
    if (memory_) remember(team, batch);
    team.both([&](int side, Team half) { differentiate_side(side, half, batch, loss, with_actor); });
    if (!memory_) return;
    memory_->differentiate(team, batch.sequences, [&](const Tile& tile) {
      memory_norms_.data()[tile.number] = sum_of_squares(memory_->gradient(tile), tile.size);
    });
  }

  // Of one side's gradient, added to `total`. The memory's counts as the actor's.
  float squared_norm(int side, float total = 0) const {
    for (const Tile& tile : sides_[side].network.tiles)
      total += sides_[side].squared_norms.data()[tile.number];
    for (size_t tile = 0; memory_ && side == kActor && tile < memory_->tiles().size(); ++tile)
      total += memory_norms_.data()[tile];
    return total;
  }

  // Moves each side by its own Adam, or without one drops its gradient. The memory goes with the actor, and
  // so does one thread's call of with_actor().
  template <class WithActor>
  void descend(Team team, size_t member, std::array<const Adam*, 2> adams, WithActor with_actor) const {
    const Trainable trainable = task_.population[member];
    team.both([&](int side, Team half) {
      const Side& own = sides_[side];
      half.each_stretch(own.network.tiles, [&](const Tile& tile) {
        if (!adams[side]) return void(std::fill_n(own.network.gradient(tile), tile.size, 0.f));
        adams[side]->apply(trainable.from(own.offset + tile.offset), tile.size, own.network.gradient(tile));
        if (side == kActor && tile.number == 0) with_actor();
      });
    });
    if (memory_ && adams[kActor]) move_memory(team, trainable, adams[kActor]);
  }

  Strips at(int side, size_t sample) const {
    const Side& own = sides_[side];
    return {own.network.forward.outputs().at(sample), own.samples.at(sample),
            own.network.backward.by_outputs().at(sample), own.metrics.at(sample)};
  }
  Strip actions(size_t sample) const { return actions_.at(sample); }
  CategoricalHead choices(size_t sample) const {
    return {task_.categories, task_.masks ? masks_.at(sample) : Strip{}};
  }

  // A sample's row in the tables [members * count, ...]. Samples lie as `Sequences` says, and so a mirror
  // image comes right after its original.
  size_t row_of(const Minibatch& batch, size_t sample) const {
    const Sequences sequences = batch.sequences;
    const size_t entry =
        memory_ ? sample % sequences.count * sequences.steps + sample / sequences.count : sample;
    // The binding checked `order`, but another Python thread could have changed it since.
    return batch.member * task_.count + std::min<size_t>(batch.order[entry], task_.count - 1);
  }

  // Fills a span's strip with the first `used` columns of a table [members, count, width].
  void gather(Strip strip, const float* table, size_t width, size_t used, const Minibatch& batch,
              Span span) const {
    strip.gather(used, span, [&](size_t sample) { return table + row_of(batch, sample) * width; });
  }

  // Writes the sums of the metrics so far, which then start again.
  void take_metrics(float* totals) const {
    std::fill_n(totals, metrics_, 0.f);
    for (const Side& side : sides_) {
      for (size_t row = 0; row < metrics_; ++row) totals[row] += side.metrics.sum(row, task_.minibatch);
      side.metrics.clear();
    }
  }

 private:
  // The actor or the critic, with all that its half of the team writes.
  struct Side {
    Side(const Task& task, const Mlp& mlp, size_t offset, size_t team_size, size_t metric_rows)
        : network(mlp, team_size),
          offset(offset),
          inputs(mlp.inputs(), Team::wave(team_size)),
          samples(Task::kSampleWidth, Team::wave(team_size)),
          by_memory(task.memory.padded_units(), Team::wave(team_size)),
          metrics(metric_rows, task.minibatch),
          squared_norms(network.tiles.size()) {
      metrics.clear();
    }
    Network network;
    size_t offset;  // Of its parameters among the member's.
    Panel inputs, samples;
    Panel by_memory;  // The gradient by the memory's outputs.
    Panel metrics;
    Buffer squared_norms;  // Of each tile's gradient.
  };

  Sequences sequences_in(size_t samples) const {
    return {samples / task_.sequence_steps, task_.sequence_steps};
  }

  template <class Loss, class WithActor>
  void differentiate_side(int side, Team team, const Minibatch& batch, Loss loss,
                          WithActor with_actor) const {
    const Side& own = sides_[side];
    const float* parameters = batch.parameters + own.offset;
    auto forward = [&](Span span) {
      gather_for(side, batch, span);
      own.network.forward.run(parameters, own.inputs, span);
      loss(side, span);
    };
    auto on_tile = [&](const Tile& tile) {
      const float of_others = side == kActor && tile.number == 0 ? with_actor() : 0.f;
      own.squared_norms.data()[tile.number] =
          sum_of_squares(own.network.gradient(tile), tile.size) + of_others;
    };
    own.network.differentiate(team, parameters, own.inputs, batch.size, forward, on_tile, [&](Span span) {
      if (memory_ && (side == kActor || critic_trains_memory_)) pass_to_memory(side, parameters, span);
    });
  }

  void gather_for(int side, const Minibatch& batch, Span span) const {
    auto gather_whole = [&](Strip strip, const float* table, size_t width) {
      gather(strip, table, width, width, batch, span);
    };
    const Side& own = sides_[side];
    const Strip inputs = own.inputs.at(span.first);
    const size_t units = task_.memory.units, features = own.network.forward.mlp.inputs() - units;
    if (memory_) inputs.gather(units, span, [&](size_t sample) { return memory_->outputs(sample); });
    gather_whole(own.samples.at(span.first), task_.samples, Task::kSampleWidth);
    if (side == kCritic) return gather_whole(inputs.from_row(units), task_.critic_features, features);
    gather(inputs.from_row(units), task_.features, task_.feature_width, features, batch, span);
    gather_whole(actions_.at(span.first), task_.actions, task_.action_width());
    if (task_.masks) gather_whole(masks_.at(span.first), task_.masks, task_.logits());
  }

  void remember(Team team, const Minibatch& batch) const {
    memory_->unroll(team, batch.parameters + task_.memory_offset(), batch.sequences, [&](size_t sample) {
      const size_t row = row_of(batch, sample);
      return Moment{task_.features + row * task_.feature_width, task_.states + row * task_.memory.width(),
                    task_.starts[row] != 0};
    });
  }

  // Hands the memory a side's gradient by its outputs.
  void pass_to_memory(int side, const float* first_weights, Span span) const {
    const Side& own = sides_[side];
    const size_t units = own.network.forward.mlp.sizes[1];
    const Strip deltas = own.network.backward.deltas(0).at(span.first), result = own.by_memory.at(span.first);
    multiply({first_weights, units, 1, deltas.data, kBlock, result.data, kBlock, units}, task_.memory.units,
             span.columns());
    memory_->take_gradient(side, result, span);
  }

  // Without `adam`, it only takes up the member's weights.
  void move_memory(Team team, Trainable trainable, const Adam* adam) const {
    const Trainable own = trainable.from(task_.memory_offset());
    team.each_stretch(memory_->tiles(), [&](const Tile& tile) {
      if (adam) adam->apply(own.from(tile.offset), tile.size, memory_->gradient(tile));
      memory_->take_weights(own.parameters, tile);
    });
  }

  const Task& task_;
  const size_t metrics_;
  const bool critic_trains_memory_;
  const Side sides_[2];
  const Panel actions_, masks_;
  const std::unique_ptr<const Recurrence> memory_;  // Null if there is none.
  const Buffer memory_norms_;                       // The squared norm of each of its tiles' gradient.
};

}  // namespace corral
