// PPO's epochs of minibatch updates. The losses are those of corral/algorithms/ppo/algorithm.py,
// differentiated by hand.
#pragma once

#include "actor_critic.hpp"
#include "mirror_loss.hpp"

namespace corral {

struct PpoTask : ActorCriticTask {
  // The columns have the order of `KernelSettings` and `KernelTotals` in Python.
  enum Setting {
    kLearningRate,
    kClip,
    kValueWeight,
    kEntropyWeight,
    kMaxGradientNorm,
    kEpochs,
    kValueClip,
    kKlLimit,
    kDesiredKl,
    kMirrorWeight,
    kGuardedShare,
    kSettings
  };
  enum Metric {
    kPolicyLoss,
    kValueLoss,
    kEntropy,
    kKl,
    kClipFraction,
    kMirrorLoss,
    kGradientNorm,
    kMinibatches,
    kMetrics
  };

  Mirror mirror;
  // [members, count, 2 * deviations()]: means, then deviations. Null for an estimated KL.
  const float* old_normals;
  const float* settings;  // [members, kSettings]
  float* adapted_rates;   // [members], used where a KL is desired.
  float* metrics;         // [members, kMetrics], summed over the updates.
  float adam_epsilon;
  bool clips_apart;       // Whether the actor's and the critic's gradients each have a norm of their own.
  bool steps_deviations;  // Whether Adam moves the deviations themselves, and not their logarithms.
  bool adapts_at_once;    // Whether the first minibatch's KL counts. It is 0 unless the normaliser has moved.
  bool holds_actor;       // Whether only the critic learns. The KL then counts for nothing.
};

class PpoRunner {
  using Task = PpoTask;

 public:
  PpoRunner(const Task& task, size_t team_size)
      : task_(task),
        networks_(task, team_size, Task::kMetrics, /*critic_trains_memory=*/true),
        old_normals_(task.old_normals ? 2 * task.deviations() : 0, Team::wave(team_size)),
        entropies_(task.categories.size(), Team::wave(team_size)),
        by_mirror_loss_(task.mirror.sources ? task.actor.outputs() : 0, Team::wave(team_size)),
        by_log_std_(task.deviations(), task.minibatch),
        kl_(1, task.minibatch),
        log_std_gradient_(task.deviations()) {}

  void run(size_t member, Team team) const {
    const float* settings = task_.settings + member * Task::kSettings;
    const bool adapts = settings[Task::kDesiredKl] > 0.f;
    int64_t step = task_.steps[member];
    float rate = adapts ? task_.adapted_rates[member] : settings[Task::kLearningRate];
    float norms = 0, minibatches = 0;
    bool stopped = false;
    networks_.begin(team, member);
    for (size_t epoch = 0; epoch < task_.epochs && epoch < settings[Task::kEpochs]; ++epoch) {
      for (size_t start = 0; start < task_.count && !stopped; start += task_.minibatch) {
        const Minibatch batch{networks_.minibatch(member, epoch, start), settings};
        networks_.differentiate(
            team, batch, [&](int side, Span span) { loss(side, batch, span); },
            [&] { return differentiate_deviations(batch); });
        const float squares[2] = {networks_.squared_norm(kActor), networks_.squared_norm(kCritic)};
        const float norm = std::sqrt(networks_.squared_norm(kCritic, squares[kActor]));
        const float kl = kl_.sum(0, batch.size);
        norms += norm;
        minibatches += 1;
        stopped = !task_.holds_actor && kl > settings[Task::kKlLimit];
        if (!stopped) ++step;
        const bool has_kl = !task_.holds_actor && (epoch > 0 || start > 0 || task_.adapts_at_once);
        if (!stopped && adapts && has_kl) rate = adapted_rate(rate, kl, settings[Task::kDesiredKl]);
        auto adam_for = [&](int side) {
          const float own_norm = task_.clips_apart ? std::sqrt(squares[side]) : norm;
          const float scale = settings[Task::kMaxGradientNorm] / (own_norm + 1e-6f);
          const float share = side == kActor ? settings[Task::kGuardedShare] : 1.f;
          return Adam(step, rate * share, task_.adam_epsilon, scale > 1.f ? 1.f : scale);
        };
        const Adam of_actor = adam_for(kActor), of_critic = adam_for(kCritic);
        networks_.descend(
            team, member,
            {stopped || task_.holds_actor ? nullptr : &of_actor, stopped ? nullptr : &of_critic},
            [&] { move_deviations(of_actor, task_.population[member].from(task_.actor.size())); });
      }
    }
    team.once([&] {
      task_.steps[member] = step;
      if (adapts) task_.adapted_rates[member] = rate;
      float* totals = task_.metrics + member * Task::kMetrics;
      networks_.take_metrics(totals);
      totals[Task::kGradientNorm] = norms;
      totals[Task::kMinibatches] = minibatches;
    });
  }

 private:
  struct Minibatch : ActorCritic::Minibatch {
    const float* settings;
  };

  static float adapted_rate(float rate, float kl, float desired_kl) {
    constexpr float kFactor = 1.5f, kLowest = 1e-5f, kHighest = 1e-2f;
    if (kl > 2 * desired_kl) return std::min(rate, std::max(rate / kFactor, kLowest));
    if (kl < desired_kl / 2) return std::max(rate, std::min(rate * kFactor, kHighest));
    return rate;
  }

  void loss(int side, const Minibatch& batch, Span span) const {
    const size_t width = 2 * task_.deviations();
    if (side == kActor && task_.old_normals)
      networks_.gather(old_normals_.at(span.first), task_.old_normals, width, width, batch, span);
    span.each_vector(
        [&](size_t sample) { side == kActor ? policy_loss(batch, sample) : value_loss(batch, sample); });
  }

  // Returns their gradient's squared norm.
  float differentiate_deviations(const Minibatch& batch) const {
    float* gradient = log_std_gradient_.data();
    for (size_t row = 0; row < task_.deviations(); ++row) {
      gradient[row] = by_log_std_.sum(row, batch.size);
      if (task_.steps_deviations) gradient[row] /= std::exp(batch.parameters[task_.actor.size() + row]);
    }
    return sum_of_squares(gradient, task_.deviations());
  }

  void move_deviations(const Adam& adam, Trainable log_std) const {
    constexpr float kSmallestDeviation = 1e-6f;
    float* gradient = log_std_gradient_.data();
    if (!task_.steps_deviations) return adam.apply(log_std, task_.deviations(), gradient);
    for (size_t row = 0; row < task_.deviations(); ++row) {
      const float before = std::exp(log_std.parameters[row]);
      float deviation = before;
      adam.apply({&deviation, log_std.first_moments + row, log_std.second_moments + row}, 1, gradient + row);
      if (deviation != before) log_std.parameters[row] = std::log(std::max(deviation, kSmallestDeviation));
    }
  }

  void value_loss(const Minibatch& batch, size_t sample) const {
    const auto [outputs, samples, by_outputs, metrics] = networks_.at(kCritic, sample);
    const float clip = batch.settings[Task::kValueClip];
    const Vector weight = samples[Task::kValid] / float(batch.size);
    const Vector value = outputs[0], target = samples[Task::kTarget];
    const Vector before = samples[Task::kValue], moved = value - before;
    const Vector plain_error = value - target, clipped_error = before + clamp(moved, -clip, clip) - target;
    const Integers clipped =
        (moved * moved > clip * clip) & (clipped_error * clipped_error > plain_error * plain_error);
    const Vector error = clipped ? clipped_error : plain_error;
    metrics[Task::kValueLoss] += weight * error * error;
    const Vector slope = 2 * batch.settings[Task::kValueWeight] * weight * error;
    by_outputs[0] = clipped ? Vector{} : slope;
  }

  void policy_loss(const Minibatch& batch, size_t sample) const {
    const auto [outputs, samples, gradient, metrics] = networks_.at(kActor, sample);
    const Strip actions = networks_.actions(sample), entropies = entropies_.at(sample);
    const size_t logits = task_.logits();
    // Either head may have nothing to do. The two are independent, so their scores add up.
    const CategoricalHead choices = networks_.choices(sample);
    const GaussianHead values{task_.actor.outputs() - logits, batch.parameters + task_.actor.size()};
    const Score of_choices = choices.score(outputs, actions, gradient, entropies);
    const Score of_values = values.score(outputs.from_row(logits), actions.from_row(task_.categories.size()),
                                         gradient.from_row(logits));
    const Score slopes = clipped_loss(batch, sample, of_choices + of_values);
    const Vector mirror_weight = task_.mirror.sources ? mirror_loss(batch, sample, choices) : Vector{};
    choices.differentiate(slopes, actions, gradient, entropies);
    values.differentiate(slopes, gradient.from_row(logits), by_log_std_.at(sample));
    for (size_t row = 0; task_.mirror.sources && row < task_.actor.outputs(); ++row)
      gradient[row] += mirror_weight * by_mirror_loss_.at(sample)[row];
  }

  // Returns the weight of each sample's derivatives, which it leaves in `by_mirror_loss_`.
  Vector mirror_loss(const Minibatch& batch, size_t sample, const CategoricalHead& choices) const {
    const auto [outputs, samples, log_shares, metrics] = networks_.at(kActor, sample);
    const Vector counts = samples[Task::kValid] * (1.f - task_.mirror.played());
    const Vector weight = counts / float(batch.size / 2 * task_.action_width());
    const Vector loss = task_.mirror.loss(choices, log_shares, outputs, task_.logits(), task_.actor.outputs(),
                                          by_mirror_loss_.at(sample));
    metrics[Task::kMirrorLoss] += weight * loss;
    return weight * batch.settings[Task::kMirrorWeight];
  }

  // Returns the loss's derivatives by the score.
  Score clipped_loss(const Minibatch& batch, size_t sample, const Score& score) const {
    const auto [outputs, samples, by_outputs, metrics] = networks_.at(kActor, sample);
    const float clip = batch.settings[Task::kClip];
    const Vector weight = samples[Task::kValid] / float(batch.size), advantage = samples[Task::kAdvantage];
    const Vector log_ratio = weight > 0.f ? score.log_probability - samples[Task::kLogProbability] : Vector{};
    const Vector ratio = exp(log_ratio), bounded = clamp(ratio, 1 - clip, 1 + clip);
    const Integers clipped = bounded * advantage < ratio * advantage;
    metrics[Task::kPolicyLoss] -= weight * advantage * (clipped ? bounded : ratio);
    metrics[Task::kEntropy] += weight * score.entropy;
    const Vector kl = task_.old_normals ? exact_kl(batch, sample) : ratio - 1.f - log_ratio;
    const Vector share = task_.mirror.sources ? 2.f * weight * task_.mirror.played() : weight;
    metrics[Task::kKl] += kl_.at(sample)[0] = share > 0.f ? share * kl : Vector{};
    metrics[Task::kClipFraction] += bounded != ratio ? weight : Vector{};
    return {clipped ? Vector{} : -weight * advantage * ratio, -weight * batch.settings[Task::kEntropyWeight]};
  }

  // From the old normal distribution to the present one. All actions are continuous.
  Vector exact_kl(const Minibatch& batch, size_t sample) const {
    const GaussianHead head{task_.deviations(), batch.parameters + task_.actor.size()};
    const Strip means = networks_.at(kActor, sample).outputs, old = old_normals_.at(sample);
    Vector total{};
    for (size_t index = 0; index < head.width; ++index) {
      const Vector precision = head.precision(index);
      const Vector distance = (old[index] - means[index]) * precision,
                   ratio = old[head.width + index] * precision;
      total += 0.5f * (ratio * ratio - 1.f + distance * distance) - log(ratio);
    }
    return total;
  }

  const Task& task_;
  const ActorCritic networks_;
  const Panel old_normals_, entropies_, by_mirror_loss_;
  const Panel by_log_std_, kl_;  // Each sample's share in the latest minibatch.
  const Buffer log_std_gradient_;
};

}  // namespace corral
