// A student's epochs of minibatch updates. The losses are those of corral/algorithms/imitate/algorithm.py,
// differentiated by hand.
#pragma once

#include "actor_critic.hpp"

namespace corral {

struct ImitationTask : ActorCriticTask {
  // The columns have the order of `KernelSettings` and `KernelTotals` in Python.
  enum Setting { kLearningRate, kMaxGradientNorm, kSettings };
  enum Metric { kImitationLoss, kValueLoss, kActionError, kAgreement, kMinibatches, kMetrics };

  const float* settings;  // [members, kSettings]
  float* metrics;         // [members, kMetrics], summed over the updates that had a valid sample.
  bool is_bounded;        // Whether all actions are continuous, with bounds at -1 and 1.
};

class ImitationRunner {
  using Task = ImitationTask;

 public:
  ImitationRunner(const Task& task, size_t team_size)
      : task_(task),
        networks_(task, team_size, Task::kMetrics, /*critic_trains_memory=*/false),
        entropies_(task.categories.size(), Team::wave(team_size)) {}

  void run(size_t member, Team team) const {
    const float* settings = task_.settings + member * Task::kSettings;
    int64_t step = task_.steps[member];
    float minibatches = 0;
    networks_.begin(team, member);
    for (size_t epoch = 0; epoch < task_.epochs; ++epoch) {
      for (size_t start = 0; start < task_.count; start += task_.minibatch) {
        const ActorCritic::Minibatch batch = networks_.minibatch(member, epoch, start);
        const float valid = count_valid(batch), share = 1.f / std::max(valid, 1.f);
        auto loss = [&](int side, Span span) {
          span.each_vector(
              [&](size_t at) { side == kActor ? actor_loss(at, share) : value_loss(at, share); });
        };
        networks_.differentiate(team, batch, loss, [] { return 0.f; });
        const float norm = std::sqrt(networks_.squared_norm(kCritic, networks_.squared_norm(kActor)));
        const float scale = settings[Task::kMaxGradientNorm] / (norm + 1e-6f);
        const Adam adam(++step, settings[Task::kLearningRate], kAdamEpsilon, scale > 1.f ? 1.f : scale);
        networks_.descend(team, member, {&adam, &adam}, [] {});
        minibatches += valid > 0;
      }
    }
    team.once([&] {
      task_.steps[member] = step;
      float* totals = task_.metrics + member * Task::kMetrics;
      networks_.take_metrics(totals);
      totals[Task::kMinibatches] = minibatches;
    });
  }

 private:
  static constexpr float kAdamEpsilon = 1e-8f, kSmoothing = 0.02f;

  float count_valid(const ActorCritic::Minibatch& batch) const {
    float count = 0;
    for (size_t sample = 0; sample < batch.size; ++sample)
      count += task_.samples[networks_.row_of(batch, sample) * Task::kSampleWidth + Task::kValid];
    return count;
  }

  // Each valid sample has this `share` in a loss.
  void value_loss(size_t sample, float share) const {
    const ActorCritic::Strips critic = networks_.at(kCritic, sample);
    const Vector weight = critic.samples[Task::kValid] * share;
    const Vector error = critic.outputs[0] - critic.samples[Task::kTarget];
    critic.metrics[Task::kValueLoss] += weight * error * error;
    critic.by_outputs[0] = 2.f * weight * error;
  }

  void actor_loss(size_t sample, float share) const {
    const Vector weight = networks_.at(kActor, sample).samples[Task::kValid] * share;
    if (!task_.categories.empty()) choice_loss(sample, weight / float(task_.categories.size()));
    if (task_.deviations()) continuous_loss(sample, weight / float(task_.deviations()));
  }

  void choice_loss(size_t sample, Vector weight) const {
    const ActorCritic::Strips actor = networks_.at(kActor, sample);
    const CategoricalHead head = networks_.choices(sample);
    const Strip shown = networks_.actions(sample), log_shares = actor.by_outputs;
    head.score(actor.outputs, shown, log_shares, entropies_.at(sample));
    for (size_t choice = 0, first = 0; choice < head.categories.size(); first += head.categories[choice++]) {
      const size_t options = head.categories[choice];
      Vector legal{}, best{}, largest = actor.outputs[first];
      for (size_t option = 0; option < options; ++option) {
        const Vector logit = actor.outputs[first + option];
        legal += head.if_legal(first + option, splat(1.f));
        best = logit > largest ? splat(option) : best;
        largest = logit > largest ? logit : largest;
      }
      actor.metrics[Task::kAgreement] += best == shown[choice] ? weight : Vector{};
      for (size_t option = 0, row = first; option < options; ++option, ++row) {
        const Vector log_share = log_shares[row];
        const Vector wanted =
            (shown[choice] == float(option) ? splat(1 - kSmoothing) : Vector{}) + kSmoothing / legal;
        actor.metrics[Task::kImitationLoss] -= head.if_legal(row, weight * wanted * log_share);
        actor.by_outputs[row] = head.if_legal(row, weight * (exp(log_share) - wanted));
      }
    }
  }

  void continuous_loss(size_t sample, Vector weight) const {
    const ActorCritic::Strips actor = networks_.at(kActor, sample);
    const Strip actions = networks_.actions(sample).from_row(task_.categories.size());
    for (size_t index = 0, row = task_.logits(); row < task_.actor.outputs(); ++index, ++row) {
      const Vector shown = actions[index];
      Vector error = actor.outputs[row] - shown;
      if (task_.is_bounded) error = (shown * shown >= 1.f) & (error * shown > 0.f) ? Vector{} : error;
      actor.metrics[Task::kActionError] += weight * (error < 0.f ? -error : error);
      actor.metrics[Task::kImitationLoss] += weight * error * error;
      actor.by_outputs[row] = 2.f * weight * error;
    }
  }

  const Task& task_;
  const ActorCritic networks_;
  const Panel entropies_;  // Room for `CategoricalHead::score`.
};

}  // namespace corral
