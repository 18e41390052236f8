// TD3's updates. The losses are those of corral/algorithms/td3/algorithm.py, differentiated by hand.
#pragma once

#include "critics.hpp"

namespace corral {

struct Td3Task {
  // The columns have the order of `KernelSettings` and `KernelTotals` in Python.
  enum Setting { kActorRate, kCriticRate, kGamma, kTau, kTargetNoise, kTargetNoiseClip, kSettings };
  enum Metric { kCriticsLoss, kActorLoss, kValue, kMetrics };
  enum Optimised { kActor, kCritics, kOptimised };

  Mlp actor, critic;      // The actor reads the first features, and its outputs go through tanh.
  Population population;  // Each member: actor, two critics, and then a target for each of the three.
  int64_t* steps;         // [members, kOptimised]
  Transitions transitions;
  const float* noise;   // [updates, batch, action_width], from a standard normal.
  size_t first_update;  // The actor and the targets move in the updates whose number `policy_delay` divides.
  size_t policy_delay;
  const float* settings;  // [members, kSettings]
  float* metrics;         // [members, kMetrics], summed over the updates.

  size_t trained_size() const { return actor.size() + 2 * critic.size(); }
};

class Td3Runner {
  using Task = Td3Task;

 public:
  Td3Runner(const Task& task, size_t team_size)
      : task_(task),
        samples_(task.transitions.batch),
        width_(task.transitions.action_width),
        batch_(task.transitions),
        critics_(task.critic, ValueHead{}, batch_, team_size),
        actor_(task.actor, team_size),
        judge_(task.critic, team_size),
        chosen_inputs_(task.critic.inputs(), samples_),
        metrics_(Task::kMetrics, samples_) {
    metrics_.clear();
  }

  void run(size_t member, Team team) const {
    const Trainable trainable = task_.population[member];
    const float* settings = task_.settings + member * Task::kSettings;
    float* target_actor = trainable.parameters + task_.trained_size();
    float* target_critics = target_actor + task_.actor.size();
    int64_t* steps = task_.steps + member * Task::kOptimised;
    int64_t actor_step = steps[Task::kActor], critic_step = steps[Task::kCritics];
    for (size_t index = 0; index < task_.transitions.updates; ++index) {
      const bool trains_actor = (task_.first_update + index) % task_.policy_delay == 0;
      team.each_span(0, samples_, [&](Span span) {
        batch_.gather(task_.transitions.first_sample(member, index), span);
        choose_next_actions(target_actor, settings, task_.noise + index * samples_ * width_, span);
      });
      critics_.value_next(team, target_critics);
      if (trains_actor) train_actor(team, trainable, settings, ++actor_step);
      const Adam adam(++critic_step, settings[Task::kCriticRate], kAdamEpsilon);
      team.both([&](int twin, Team half) {
        auto backup = [&](size_t sample, Strip outputs) {
          if (twin == 0) metrics_.at(sample)[Task::kValue] += batch_.weight(sample) * outputs[0];
          const Strip outcomes = batch_.outcomes.at(sample);
          const Vector discount = settings[Task::kGamma] * outcomes[Transitions::kContinuing];
          // The head halves a squared error, and TD3 does not.
          return Backup{outcomes[Transitions::kReward], discount, 2.f * batch_.weight(sample)};
        };
        const float tau = trains_actor ? settings[Task::kTau] : 0.f;
        critics_.train(twin, half, trainable.from(task_.actor.size()), adam, backup, target_critics, tau);
      });
    }
    team.once([&] {
      steps[Task::kActor] = actor_step;
      steps[Task::kCritics] = critic_step;
      float* totals = task_.metrics + member * Task::kMetrics;
      totals[Task::kCriticsLoss] = critics_.take_losses();
      for (auto metric : {Task::kActorLoss, Task::kValue}) totals[metric] = metrics_.sum(metric, samples_);
      metrics_.clear();
    });
  }

 private:
  static constexpr float kAdamEpsilon = 1e-8f;

  void choose_next_actions(const float* target_actor, const float* settings, const float* noise,
                           Span span) const {
    const float deviation = settings[Task::kTargetNoise], limit = settings[Task::kTargetNoiseClip];
    batch_.actions_in(batch_.next_inputs, span.first).gather(width_, span, noise);
    actor_.forward.run(target_actor, batch_.next_inputs, span);
    span.each_vector([&](size_t sample) {
      const Strip outputs = actor_.forward.outputs().at(sample);
      const Strip actions = batch_.actions_in(batch_.next_inputs, sample);
      for (size_t index = 0; index < width_; ++index) {
        actions[index] =
            clamp(tanh(outputs[index]) + clamp(deviation * actions[index], -limit, limit), -1, 1);
      }
    });
  }

  // Against the first critic.
  void train_actor(Team team, Trainable trainable, const float* settings, int64_t step) const {
    auto loss = [&](Span span) {
      chosen_inputs_.at(span.first).copy(batch_.inputs.at(span.first), task_.transitions.feature_width, span);
      actor_.forward.run(trainable.parameters, chosen_inputs_, span);
      span.each_vector([&](size_t sample) {
        const Strip outputs = actor_.forward.outputs().at(sample);
        const Strip actions = batch_.actions_in(chosen_inputs_, sample);
        for (size_t index = 0; index < width_; ++index) actions[index] = tanh(outputs[index]);
      });
      critics_.judge(0, span, judge_, trainable.parameters + task_.actor.size(), chosen_inputs_);
      span.each_vector([&](size_t sample) {
        const Strip actions = batch_.actions_in(chosen_inputs_, sample), slopes = critics_.slopes(0, sample);
        const Strip gradient = actor_.backward.by_outputs().at(sample);
        const Vector weight = batch_.weight(sample);
        for (size_t index = 0; index < width_; ++index) {
          gradient[index] = -weight * slopes[index] * (1.f - actions[index] * actions[index]);
        }
        metrics_.at(sample)[Task::kActorLoss] -= weight * critics_.value(0, sample);
      });
    };
    const Adam adam(step, settings[Task::kActorRate], kAdamEpsilon);
    actor_.differentiate(team, trainable.parameters, chosen_inputs_, samples_, loss, [&](const Tile& tile) {
      const Trainable own = trainable.from(tile.offset);
      adam.apply(own, tile.size, actor_.gradient(tile));
      follow(own.parameters + task_.trained_size(), own.parameters, tile.size, settings[Task::kTau]);
    });
  }

  const Task& task_;
  const size_t samples_, width_;
  const Minibatch batch_;
  const TwinCritics critics_;
  const Network actor_;
  const Network judge_;        // Scratch memory for the first critic, with room for the whole team.
  const Panel chosen_inputs_;  // The features, and then the actor's actions for them.
  const Panel metrics_;
};

}  // namespace corral
