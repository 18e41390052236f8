// Two critics of an observation and an action, which learn towards the lower of their two targets' values
// (Fujimoto et al. 2018). Each is worked on by one half of a team, whose caches then hold its parameters.
#pragma once

#include "network.hpp"
#include "optimiser.hpp"
#include "replay.hpp"
#include "value_heads.hpp"

namespace corral {

class TwinCritics {
 public:
  TwinCritics(const Mlp& mlp, const ValueHead& head, const Minibatch& batch, size_t team_size)
      : head_(head),
        batch_(batch),
        size_(mlp.size()),
        critics_{{mlp, batch.all, team_size}, {mlp, batch.all, Team::larger_half(team_size)}} {}

  // Runs work(twin, threads) for each of the `count` critics that are in use. A lone one has the whole team.
  template <class Work>
  static void each(Team team, int count, Work work) {
    count == 1 ? work(0, team) : team.both(work);
  }

  // Runs the target networks on the batch's next inputs, whose actions the caller has filled in.
  void value_next(Team team, const float* targets, int count = 2) const {
    each(team, count, [&](int twin, Team half) {
      const Critic& own = critics_[twin];
      half.each_span(0, batch_.all.batch, [&](Span span) {
        own.network.forward.run(targets + twin * size_, batch_.next_inputs, span);
        const Panel& outputs = own.network.forward.outputs();
        span.each_vector(
            [&](size_t sample) { own.next.at(sample)[kValue] = head_.value(outputs.at(sample)); });
        own.next.at(span.first).from_row(kOutputs).copy(outputs.at(span.first), head_.atoms, span);
      });
    });
  }

  // One step for one critic, after `value_next`. `both` are the parameters of both, and backup(sample,
  // outputs) gives a `Backup`. The target then moves by `tau`.
  template <class MakeBackup>
  void train(int twin, Team half, Trainable both, const Adam& adam, MakeBackup backup, float* targets,
             float tau, int count = 2) const {
    const Critic& own = critics_[twin];
    const Network& network = own.network;
    const Trainable trainable = both.from(twin * size_);
    auto loss = [&](Span span) {
      network.forward.run(trainable.parameters, batch_.inputs, span);
      span.each_vector([&](size_t sample) {
        const Strip one = critics_[0].next.at(sample), other = critics_[count - 1].next.at(sample);
        const Integers first_is_lower = one[kValue] < other[kValue];
        auto next = [=](size_t atom) {
          return first_is_lower ? one[kOutputs + atom] : other[kOutputs + atom];
        };
        const Strip outputs = network.forward.outputs().at(sample);
        const Backup wanted = backup(sample, outputs);
        own.losses.at(sample)[0] +=
            wanted.weight * head_.loss(outputs, wanted, next, network.backward.by_outputs().at(sample));
      });
    };
    network.differentiate(
        half, trainable.parameters, batch_.inputs, batch_.all.batch, loss, [&](const Tile& tile) {
          adam.apply(trainable.from(tile.offset), tile.size, network.gradient(tile));
          if (tau > 0)
            follow(targets + twin * size_ + tile.offset, trainable.parameters + tile.offset, tile.size, tau);
        });
  }

  // Finds one critic's `value` of the actions in `inputs`, and its `slopes` by them.
  void judge(int twin, Team team, const float* both, const Panel& inputs) const {
    team.each_span(0, batch_.all.batch,
                   [&](Span span) { judge(twin, span, critics_[twin].network, both, inputs); });
  }

  // The same for one span, in the scratch memory of any network of the critics' shape.
  void judge(int twin, Span span, const Network& scratch, const float* both, const Panel& inputs) const {
    const Panel& judged = critics_[twin].judged;
    const float* parameters = both + twin * size_;
    scratch.forward.run(parameters, inputs, span);
    span.each_vector([&](size_t sample) {
      const Strip outputs = scratch.forward.outputs().at(sample);
      const Vector value = judged.at(sample)[kValue] = head_.value(outputs);
      head_.differentiate_value(outputs, value, scratch.backward.by_outputs().at(sample));
    });
    scratch.backward.to_inputs(parameters, span, batch_.all.feature_width, slopes(twin, span.first));
  }

  Vector value(int twin, size_t sample) const { return critics_[twin].judged.at(sample)[kValue]; }
  Strip slopes(int twin, size_t sample) const { return critics_[twin].judged.at(sample).from_row(kSlopes); }

  // The sum of both critics' losses since the last call.
  float take_losses() const {
    float total = 0;
    for (const Critic& critic : critics_) {
      total += critic.losses.sum(0, batch_.all.batch);
      critic.losses.clear();
    }
    return total;
  }

 private:
  static constexpr size_t kValue = 0, kOutputs = 1, kSlopes = 1;

  struct Critic {
    Critic(const Mlp& mlp, const Transitions& all, size_t team_size)
        : network(mlp, team_size),
          next(kOutputs + mlp.outputs(), all.batch),
          judged(kSlopes + all.action_width, all.batch),
          losses(1, all.batch) {
      losses.clear();
    }
    Network network;
    Panel next, judged, losses;
  };

  const ValueHead head_;
  const Minibatch& batch_;
  size_t size_;
  Critic critics_[2];
};

}  // namespace corral
