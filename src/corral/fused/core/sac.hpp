// SAC's updates. The losses are those of corral/algorithms/sac/algorithm.py, differentiated by hand.
#pragma once

#include "critics.hpp"

namespace corral {

struct SacTask {
  // The columns have the order of `KernelSettings` and `KernelTotals` in Python.
  enum Setting {
    kActorRate,
    kCriticRate,
    kTemperatureRate,
    kGamma,
    kTau,
    kRewardScale,
    kTargetEntropy,
    kPull,
    kCritics,
    kSettings
  };
  enum Metric { kCriticLoss, kActorLoss, kEntropy, kValue, kMetrics };

  Mlp actor, critic;  // The actor reads the first features. Any others are privileged.
  ValueHead head;
  Population population;  // Each member: actor, two critics, log temperature.
  int64_t* steps;         // [members]
  float* targets;         // [members, 2 * critic.size()]
  Transitions transitions;
  const float *noise, *next_noise;  // As the actions, from a standard normal.
  size_t first_update;              // The actor learns in the updates whose number `policy_delay` divides.
  size_t policy_delay;
  const float* settings;  // [members, kSettings]
  float* metrics;         // [members, kMetrics], summed over the updates.
};

class SacRunner {
  using Task = SacTask;

 public:
  SacRunner(const Task& task, size_t team_size)
      : task_(task),
        samples_(task.transitions.batch),
        head_{task.transitions.action_width},
        batch_(task.transitions),
        critics_(task.critic, task.head, batch_, team_size),
        actor_(task.actor, team_size, samples_),
        chosen_inputs_(task.critic.inputs(), samples_),
        noise_(head_.width, samples_),
        draws_(kDraws, samples_),
        metrics_(Task::kMetrics, samples_) {
    metrics_.clear();
  }

  void run(size_t member, Team team) const {
    const Trainable trainable = task_.population[member];
    const Trainable critics = trainable.from(task_.actor.size());
    float* targets = task_.targets + member * 2 * task_.critic.size();
    const float* settings = task_.settings + member * Task::kSettings;
    const int count = settings[Task::kCritics] == 1.f ? 1 : 2;
    int64_t step = task_.steps[member];
    for (size_t index = 0; index < task_.transitions.updates; ++index) {
      const Update update{trainable,
                          settings,
                          task_.transitions.first_sample(member, index),
                          ++step,
                          std::exp(trainable.parameters[task_.population.size - 1]),
                          (task_.first_update + index) % task_.policy_delay == 0,
                          count};
      team.each_span(0, samples_, [&](Span span) { draw_actions(update, span); });
      critics_.value_next(team, targets, count);
      TwinCritics::each(team, count, [&](int twin, Team half) {
        const Adam adam(step, settings[Task::kCriticRate], kAdamEpsilon);
        auto backup = [&](size_t sample, Strip) { return soft_backup(update, sample); };
        critics_.train(twin, half, critics, adam, backup, targets, settings[Task::kTau], count);
        if (update.trains_actor) critics_.judge(twin, half, critics.parameters, chosen_inputs_);
      });
      if (update.trains_actor) train_actor(update, team);
    }
    team.once([&] {
      task_.steps[member] = step;
      float* totals = task_.metrics + member * Task::kMetrics;
      for (size_t metric = 0; metric < Task::kMetrics; ++metric)
        totals[metric] = metrics_.sum(metric, samples_);
      totals[Task::kCriticLoss] = critics_.take_losses() * 2 / count;  // A lone critic stands for both.
      metrics_.clear();
    });
  }

 private:
  static constexpr float kAdamEpsilon = 1e-8f;
  enum Draw { kLogProbability, kNextLogProbability, kByLogTemperature, kDraws };

  struct Update {
    Trainable trainable;
    const float* settings;
    size_t first_sample;
    int64_t step;
    float temperature;
    bool trains_actor;
    int critics;  // How many are in use.
  };

  // The present observations come last, so that their forward pass and their noise stay for `train_actor`.
  void draw_actions(const Update& update, Span span) const {
    auto draw = [&](const Panel& inputs, const float* noise, Draw row) {
      noise_.at(span.first).gather(head_.width, span, noise + update.first_sample * head_.width);
      actor_.forward.run(update.trainable.parameters, inputs, span);
      span.each_vector([&](size_t sample) {
        const Strip outputs = actor_.forward.outputs().at(sample);
        draws_.at(sample)[row] = head_.draw(outputs, noise_.at(sample), batch_.actions_in(inputs, sample));
      });
    };
    batch_.gather(update.first_sample, span);
    draw(batch_.next_inputs, task_.next_noise, kNextLogProbability);
    if (!update.trains_actor) return;
    chosen_inputs_.at(span.first).copy(batch_.inputs.at(span.first), task_.transitions.feature_width, span);
    draw(chosen_inputs_, task_.noise, kLogProbability);
  }

  Backup soft_backup(const Update& update, size_t sample) const {
    const Strip outcomes = batch_.outcomes.at(sample);
    const Vector reward = update.settings[Task::kRewardScale] * outcomes[Transitions::kReward];
    const Vector discount = update.settings[Task::kGamma] * outcomes[Transitions::kContinuing];
    const Vector bonus = -update.temperature * draws_.at(sample)[kNextLogProbability];
    return {reward + discount * bonus, discount, batch_.weight(sample)};
  }

  void actor_loss(const Update& update, size_t sample) const {
    const int last = update.critics - 1;
    const Integers first_is_lower = critics_.value(0, sample) < critics_.value(last, sample);
    const Vector value = first_is_lower ? critics_.value(0, sample) : critics_.value(last, sample);
    const Vector weight = batch_.weight(sample), log_probability = draws_.at(sample)[kLogProbability];
    const Strip one = critics_.slopes(0, sample), other = critics_.slopes(last, sample);
    const Strip chosen = batch_.actions_in(chosen_inputs_, sample);
    const Strip replayed = batch_.actions_in(batch_.inputs, sample);
    auto slope = [=](size_t index) { return first_is_lower ? one[index] : other[index]; };
    const bool is_pulled = update.settings[Task::kPull] > 0.f;
    Vector pull{};
    if (is_pulled) {
      for (size_t index = 0; index < head_.width; ++index) pull += slope(index) * slope(index);
      pull = update.settings[Task::kPull] * sqrt(pull);
    }
    auto by_action = [=](size_t index) {
      if (!is_pulled) return -weight * slope(index);
      return weight * (pull * (chosen[index] - replayed[index]) - slope(index));
    };
    head_.differentiate(actor_.forward.outputs().at(sample), noise_.at(sample), chosen,
                        weight * update.temperature, by_action, actor_.backward.by_outputs().at(sample));
    draws_.at(sample)[kByLogTemperature] =
        -weight * (log_probability + update.settings[Task::kTargetEntropy]);
    const Strip metrics = metrics_.at(sample);
    metrics[Task::kActorLoss] += weight * (update.temperature * log_probability - value);
    metrics[Task::kEntropy] -= weight * log_probability;
    metrics[Task::kValue] += weight * value;
  }

  void train_actor(const Update& update, Team team) const {
    const int64_t step = (update.step - 1) / int64_t(task_.policy_delay) + 1;
    const Adam adam(step, update.settings[Task::kActorRate], kAdamEpsilon);
    auto loss = [&](Span span) { span.each_vector([&](size_t sample) { actor_loss(update, sample); }); };
    actor_.differentiate(
        team, update.trainable.parameters, chosen_inputs_, samples_, loss, [&](const Tile& tile) {
          adam.apply(update.trainable.from(tile.offset), tile.size, actor_.gradient(tile));
          if (tile.number > 0) return;
          float slope = draws_.sum(kByLogTemperature, samples_);
          const Trainable log_temperature = update.trainable.from(task_.population.size - 1);
          Adam(step, update.settings[Task::kTemperatureRate], kAdamEpsilon).apply(log_temperature, 1, &slope);
        });
  }

  const Task& task_;
  const size_t samples_;
  const SquashedGaussianHead head_;
  const Minibatch batch_;
  const TwinCritics critics_;
  const Network actor_;
  const Panel chosen_inputs_;  // The features, and then the actions that the actor draws for them.
  const Panel noise_, draws_;
  const Panel metrics_;  // Each sample's share, summed over the updates.
};

}  // namespace corral
