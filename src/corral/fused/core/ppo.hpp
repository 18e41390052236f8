// PPO's epochs of minibatch updates. The losses are those of corral/algorithms/ppo/losses.py, differentiated
// by hand. One half of a team trains the actor and the other the critic.
#pragma once

#include "mlp.hpp"
#include "population.hpp"
#include "threads.hpp"

namespace corral {

struct PpoTask {
  // The columns have the order of `Samples`, `Settings` and `Totals` in Python.
  enum Sample { kLogProbability, kAdvantage, kTarget, kValid, kValue, kSampleWidth };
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
    kSettings
  };
  enum Metric {
    kPolicyLoss,
    kValueLoss,
    kEntropy,
    kKl,
    kClipFraction,
    kGradientNorm,
    kExtraLoss,
    kMinibatches,
    kMetrics
  };

  Population population;  // Each member: actor, log standard deviations (if Gaussian), critic.
  Mlp actor, critic;
  std::vector<size_t> categories;  // The sizes of independent categorical choices. Empty for a Gaussian.
  size_t count, epochs, minibatch;
  const float* features;  // [members, count, critic.inputs()]. The actor reads the first of them.
  const float* actions;   // [members, count, action_width()]
  const float* samples;   // [members, count, kSampleWidth]
  const uint32_t* order;  // [members, epochs, count]
  const float* settings;  // [members, kSettings]
  float* adapted_rates;   // [members], used where a KL is desired.
  float* metrics;         // [members, kMetrics], summed over the updates.

  size_t action_width() const { return categories.empty() ? actor.outputs() : categories.size(); }
  size_t policy_size() const { return actor.size() + (categories.empty() ? actor.outputs() : 0); }
};

class PpoRunner {
  using Task = PpoTask;

 public:
  explicit PpoRunner(const Task& task)
      : task_(task),
        halves_{Half(task.actor, 0, task.policy_size()),
                Half(task.critic, task.policy_size(), task.critic.size())},
        actions_(task.action_width()),
        entropies_(task.action_width()) {}

  void run(size_t member, Team team) {
    const Trainable trainable = task_.population[member];
    const float* settings = task_.settings + member * Task::kSettings;
    const bool adapts = settings[Task::kDesiredKl] > 0.f;
    int64_t step = *trainable.steps;
    float rate = adapts ? task_.adapted_rates[member] : settings[Task::kLearningRate];
    bool stopped = false;
    for (size_t epoch = 0; epoch < task_.epochs && epoch < settings[Task::kEpochs]; ++epoch) {
      for (size_t start = 0; start < task_.count && !stopped; start += task_.minibatch) {
        const uint32_t* order = task_.order + (member * task_.epochs + epoch) * task_.count + start;
        const size_t size = std::min(task_.minibatch, task_.count - start);
        team.both([&](int half) { differentiate(half, member, order, size); });
        const float norm = std::sqrt(halves_[0].squared_norm + halves_[1].squared_norm);
        const float scale = settings[Task::kMaxGradientNorm] / (norm + 1e-6f);
        stopped = halves_[0].kl > settings[Task::kKlLimit];
        if (!stopped) ++step;
        const bool is_first = epoch == 0 && start == 0;  // Its KL is 0, whatever the rate.
        if (!stopped && adapts && !is_first)
          rate = adapted_rate(rate, halves_[0].kl, settings[Task::kDesiredKl]);
        const Adam adam{step, rate, 1e-5f, scale > 1.f ? 1.f : scale};
        team.both([&](int half) {
          Half& own = halves_[half];
          if (stopped) {
            std::fill_n(own.gradient.data(), own.size, 0.f);
          } else {
            adam.apply(trainable, own.offset, own.size, own.gradient.data());
          }
          if (half == 0) return;
          own.metrics[Task::kGradientNorm] += norm;
          own.metrics[Task::kMinibatches] += 1.f;
        });
      }
    }
    team.both([&](int half) {
      if (half == 1) return;
      *trainable.steps = step;
      if (adapts) task_.adapted_rates[member] = rate;
      hand_over(halves_[0].metrics, halves_[1].metrics, task_.metrics + member * Task::kMetrics);
    });
  }

 private:
  struct alignas(64) Half {
    Half(const Mlp& mlp, size_t offset, size_t size)
        : forward(mlp), backward(mlp), gradient(Buffer::zeros(size)), offset(offset), size(size) {}
    Forward forward;
    Backward backward;
    Panel samples{Task::kSampleWidth};
    Buffer gradient;
    size_t offset, size;
    float squared_norm = 0, kl = 0;  // Of the latest minibatch.
    float metrics[Task::kMetrics] = {};
  };

  // Where the loss of one vector of samples finds its operands.
  struct Place {
    const Panel& outputs;
    const float *parameters, *settings;
    size_t column;
    Vector weight;  // 1 / minibatch size, or 0 for a sample that does not count.
  };

  static float adapted_rate(float rate, float kl, float desired_kl) {
    constexpr float kFactor = 1.5f, kLowest = 1e-5f, kHighest = 1e-2f;
    if (kl > 2 * desired_kl) return std::min(rate, std::max(rate / kFactor, kLowest));
    if (kl < desired_kl / 2) return std::max(rate, std::min(rate * kFactor, kHighest));
    return rate;
  }

  void differentiate(int half, size_t member, const uint32_t* order, size_t size) {
    Half& own = halves_[half];
    const float* parameters = task_.population[member].parameters + own.offset;
    own.kl = 0;
    for (size_t start = 0; start < size; start += kBlock) {
      const size_t count = std::min(kBlock, size - start);
      auto gather = [&](const Panel& panel, const float* table, size_t width, size_t used) {
        // The binding checked `order`, but another Python thread could have changed it since.
        panel.gather(0, used, count, [&](size_t column) {
          return table +
                 (member * task_.count + std::min<size_t>(order[start + column], task_.count - 1)) * width;
        });
      };
      gather(own.forward.input(), task_.features, task_.critic.inputs(),
             (half ? task_.critic : task_.actor).inputs());
      gather(own.samples, task_.samples, Task::kSampleWidth, Task::kSampleWidth);
      if (half == 0) gather(actions_, task_.actions, task_.action_width(), task_.action_width());
      const Panel& outputs = own.forward.run(parameters, count);
      for (size_t column = 0; column < count; column += kLanes) {
        const Place place{outputs, parameters, task_.settings + member * Task::kSettings, column,
                          own.samples.get(Task::kValid, column) / float(size)};
        half == 1                  ? value_loss(place)
        : task_.categories.empty() ? gaussian_loss(place)
                                   : categorical_loss(place);
      }
      own.backward.to_parameters(own.forward, parameters, own.gradient.data());
    }
    own.squared_norm = sum_of_squares(own.gradient.data(), own.size);
  }

  void value_loss(const Place& at) {
    Half& own = halves_[1];
    const float clip = at.settings[Task::kValueClip];
    const Vector value = at.outputs.get(0, at.column), target = own.samples.get(Task::kTarget, at.column);
    const Vector before = own.samples.get(Task::kValue, at.column), moved = value - before;
    const Vector plain_error = value - target, clipped_error = before + clamp(moved, -clip, clip) - target;
    const Integers clipped =
        (moved * moved > clip * clip) & (clipped_error * clipped_error > plain_error * plain_error);
    const Vector error = clipped ? clipped_error : plain_error;
    own.metrics[Task::kValueLoss] += sum(at.weight * error * error);
    const Vector slope = 2 * at.settings[Task::kValueWeight] * at.weight * error;
    own.backward.output_gradient().set(0, at.column, clipped ? Vector{} : slope);
  }

  // Returns the loss's derivative by the log-probability.
  Vector clipped_loss(const Place& at, Vector log_probability, Vector entropy) {
    Half& own = halves_[0];
    const float clip = at.settings[Task::kClip];
    const Vector before = own.samples.get(Task::kLogProbability, at.column);
    const Vector log_ratio = at.weight > 0.f ? log_probability - before : Vector{}, ratio = exp(log_ratio);
    const Vector advantage = own.samples.get(Task::kAdvantage, at.column),
                 bounded = clamp(ratio, 1 - clip, 1 + clip);
    const Integers clipped = bounded * advantage < ratio * advantage;
    own.metrics[Task::kPolicyLoss] -= sum(at.weight * advantage * (clipped ? bounded : ratio));
    own.metrics[Task::kEntropy] += sum(at.weight * entropy);
    const float kl = sum(at.weight * (ratio - 1.f - log_ratio));
    own.kl += kl;
    own.metrics[Task::kKl] += kl;
    own.metrics[Task::kClipFraction] += sum(bounded != ratio ? at.weight : Vector{});
    return clipped ? Vector{} : -at.weight * advantage * ratio;
  }

  void gaussian_loss(const Place& at) {
    Half& own = halves_[0];
    const size_t width = task_.action_width();
    const float* log_std = at.parameters + task_.actor.size();
    const Panel& gradient = own.backward.output_gradient();
    Vector log_probability{}, entropy{};
    for (size_t index = 0; index < width; ++index) {
      const Vector precision = exp(splat(-log_std[index]));
      const Vector z = (actions_.get(index, at.column) - at.outputs.get(index, at.column)) * precision;
      log_probability -= 0.5f * z * z + (log_std[index] + kHalfLog2Pi);
      entropy += log_std[index] + kHalfLog2Pi + 0.5f;
      actions_.set(index, at.column, z);
      gradient.set(index, at.column, z * precision);
    }
    const Vector slope = clipped_loss(at, log_probability, entropy);
    const Vector bonus = at.weight * at.settings[Task::kEntropyWeight];
    for (size_t index = 0; index < width; ++index) {
      const Vector z = actions_.get(index, at.column);
      gradient.set(index, at.column, slope * gradient.get(index, at.column));
      own.gradient.data()[task_.actor.size() + index] += sum(slope * (z * z - 1.f) - bonus);
    }
  }

  void categorical_loss(const Place& at) {
    const Panel& gradient = halves_[0].backward.output_gradient();
    const std::vector<size_t>& categories = task_.categories;
    Vector log_probability{}, entropy{};
    for (size_t choice = 0, first = 0; choice < categories.size(); first += categories[choice++]) {
      const size_t end = first + categories[choice];
      Vector largest = at.outputs.get(first, at.column), total{}, own_entropy{};
      for (size_t row = first; row < end; ++row) {
        largest = largest > at.outputs.get(row, at.column) ? largest : at.outputs.get(row, at.column);
      }
      for (size_t row = first; row < end; ++row) total += exp(at.outputs.get(row, at.column) - largest);
      const Vector log_total = log(total);
      for (size_t row = first; row < end; ++row) {
        const Vector log_share = at.outputs.get(row, at.column) - largest - log_total;
        log_probability += actions_.get(choice, at.column) == float(row - first) ? log_share : Vector{};
        own_entropy -= exp(log_share) * log_share;
        gradient.set(row, at.column, log_share);
      }
      entropies_.set(choice, at.column, own_entropy);
      entropy += own_entropy;
    }
    const Vector slope = clipped_loss(at, log_probability, entropy);
    const Vector bonus = at.weight * at.settings[Task::kEntropyWeight];
    for (size_t choice = 0, first = 0; choice < categories.size(); first += categories[choice++]) {
      for (size_t row = first; row < first + categories[choice]; ++row) {
        const Vector log_share = gradient.get(row, at.column), share = exp(log_share);
        const Vector taken = actions_.get(choice, at.column) == float(row - first) ? splat(1.f) : Vector{};
        const Vector spread = share * (log_share + entropies_.get(choice, at.column));
        gradient.set(row, at.column, slope * (taken - share) + bonus * spread);
      }
    }
  }

  const Task& task_;
  Half halves_[2];
  Panel actions_, entropies_;
};

}  // namespace corral
