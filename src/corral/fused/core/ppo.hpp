// PPO's epochs of minibatch updates. The losses are those of corral/algorithms/ppo/algorithm.py,
// differentiated by hand. One half of a team trains the actor and the other the critic. Both read any
// memory's outputs before their features, and the whole team trains that.
#pragma once

#include <numeric>

#include "mirror_loss.hpp"
#include "network.hpp"
#include "optimiser.hpp"
#include "policy_heads.hpp"
#include "recurrence.hpp"

namespace corral {

struct PpoTask {
  // The columns have the order of `Samples`, `KernelSettings` and `KernelTotals` in Python.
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
    kMirrorWeight,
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

  Mlp actor, critic;
  Memory memory;
  std::vector<size_t> categories;  // The sizes of independent choices. Outputs after their logits are means.
  Population population;  // Each member: actor, a log standard deviation for each mean, critic, memory.
  Mirror mirror;
  int64_t* steps;  // [members]
  size_t count, epochs, minibatch;
  size_t sequence_steps;  // So many consecutive entries of `order` are one sequence. 1 without a memory.
  size_t feature_width;
  const float* features;         // [members, count, feature_width]. The actor reads the first of them.
  const float* critic_features;  // [members, count, critic.inputs() - memory.units]
  const float* states;           // [members, count, memory.width()] before each step.
  const uint8_t* starts;         // [members, count] where an episode starts.
  const float*
      old_normals;  // [members, count, 2 * deviations()]: means, then deviations. Null for an estimated KL.
  const float* actions;   // [members, count, action_width()]: the choices, then the continuous values.
  const float* masks;     // [members, count, logits()], with 0 for an illegal option. Null if there are none.
  const float* samples;   // [members, count, kSampleWidth]
  const uint32_t* order;  // [members, epochs, count]
  const float* settings;  // [members, kSettings]
  float* adapted_rates;   // [members], used where a KL is desired.
  float* metrics;         // [members, kMetrics], summed over the updates.
  float adam_epsilon;
  bool clips_apart;       // Whether the actor's and the critic's gradients each have a norm of their own.
  bool steps_deviations;  // Whether Adam moves the deviations themselves, and not their logarithms.
  bool adapts_at_once;    // Whether the first minibatch's KL counts. It is 0 unless the normaliser has moved.
  bool holds_actor;       // Whether only the critic learns. The KL then counts for nothing.

  size_t logits() const { return std::accumulate(categories.begin(), categories.end(), size_t{0}); }
  size_t deviations() const { return actor.outputs() - logits(); }
  size_t action_width() const { return categories.size() + deviations(); }
  size_t policy_size() const { return actor.size() + deviations(); }
  size_t memory_offset() const { return policy_size() + critic.size(); }
};

class PpoRunner {
  using Task = PpoTask;

 public:
  PpoRunner(const Task& task, size_t team_size)
      : task_(task),
        sides_{{task, task.actor, 0, Team::larger_half(team_size)},
               {task, task.critic, task.policy_size(), Team::larger_half(team_size)}},
        actions_(task.action_width(), Team::wave(team_size)),
        masks_(task.masks ? task.logits() : 0, Team::wave(team_size)),
        old_normals_(task.old_normals ? 2 * task.deviations() : 0, Team::wave(team_size)),
        entropies_(task.categories.size(), Team::wave(team_size)),
        by_mirror_loss_(task.mirror.sources ? task.actor.outputs() : 0, Team::wave(team_size)),
        by_log_std_(task.deviations(), task.minibatch),
        kl_(1, task.minibatch),
        log_std_gradient_(task.deviations()),
        memory_(task.memory.layers ? std::make_unique<Recurrence>(task.memory, sequences_in(task.minibatch))
                                   : nullptr),
        memory_norms_(memory_ ? memory_->tiles().size() : 0) {}

  void run(size_t member, Team team) const {
    const Trainable trainable = task_.population[member];
    const float* settings = task_.settings + member * Task::kSettings;
    const bool adapts = settings[Task::kDesiredKl] > 0.f;
    int64_t step = task_.steps[member];
    float rate = adapts ? task_.adapted_rates[member] : settings[Task::kLearningRate];
    float norms = 0, minibatches = 0;
    bool stopped = false;
    if (memory_) move_memory(team, trainable, nullptr);
    for (size_t epoch = 0; epoch < task_.epochs && epoch < settings[Task::kEpochs]; ++epoch) {
      for (size_t start = 0; start < task_.count && !stopped; start += task_.minibatch) {
        const size_t size = std::min(task_.minibatch, task_.count - start);
        const Minibatch batch{member,   trainable.parameters,
                              settings, task_.order + (member * task_.epochs + epoch) * task_.count + start,
                              size,     sequences_in(size)};
        if (memory_) remember(team, batch);
        team.both([&](int side, Team half) { differentiate(side, half, batch); });
        if (memory_) differentiate_memory(team, batch);
        const float squares[2] = {squared_norm(kActor), squared_norm(kCritic)};
        const float norm = std::sqrt(squared_norm(kCritic, squares[kActor])), kl = kl_.sum(0, batch.size);
        norms += norm;
        minibatches += 1;
        stopped = !task_.holds_actor && kl > settings[Task::kKlLimit];
        if (!stopped) ++step;
        const bool has_kl = !task_.holds_actor && (epoch > 0 || start > 0 || task_.adapts_at_once);
        if (!stopped && adapts && has_kl) rate = adapted_rate(rate, kl, settings[Task::kDesiredKl]);
        auto adam_for = [&](int side) {
          const float own_norm = task_.clips_apart ? std::sqrt(squares[side]) : norm;
          const float scale = settings[Task::kMaxGradientNorm] / (own_norm + 1e-6f);
          return Adam(step, rate, task_.adam_epsilon, scale > 1.f ? 1.f : scale);
        };
        const Adam adams[2] = {adam_for(kActor), adam_for(kCritic)};
        const bool stays[2] = {stopped || task_.holds_actor, stopped};
        team.both([&](int side, Team half) {
          descend(side, half, trainable, stays[side] ? nullptr : &adams[side]);
        });
        if (memory_ && !stays[kActor]) move_memory(team, trainable, &adams[kActor]);
      }
    }
    team.once([&] {
      task_.steps[member] = step;
      if (adapts) task_.adapted_rates[member] = rate;
      float* totals = task_.metrics + member * Task::kMetrics;
      take_metrics(totals);
      totals[Task::kGradientNorm] = norms;
      totals[Task::kMinibatches] = minibatches;
    });
  }

 private:
  enum Role { kActor, kCritic };

  // The actor or the critic, with all that its half of the team writes.
  struct Side {
    Side(const Task& task, const Mlp& mlp, size_t offset, size_t team_size)
        : network(mlp, team_size),
          offset(offset),
          inputs(mlp.inputs(), Team::wave(team_size)),
          samples(Task::kSampleWidth, Team::wave(team_size)),
          by_memory(task.memory.padded_units(), Team::wave(team_size)),
          metrics(Task::kMetrics, task.minibatch),
          squared_norms(network.tiles.size()) {
      metrics.clear();
    }
    Network network;
    size_t offset;  // Of its parameters among the member's.
    Panel inputs, samples;
    Panel by_memory;       // The gradient by the memory's outputs.
    Panel metrics;         // Each sample's share, summed over the minibatches.
    Buffer squared_norms;  // Of each tile's gradient.
  };

  struct Minibatch {
    size_t member;
    const float *parameters, *settings;
    const uint32_t* order;
    size_t size;
    Sequences sequences;
  };

  static float adapted_rate(float rate, float kl, float desired_kl) {
    constexpr float kFactor = 1.5f, kLowest = 1e-5f, kHighest = 1e-2f;
    if (kl > 2 * desired_kl) return std::min(rate, std::max(rate / kFactor, kLowest));
    if (kl < desired_kl / 2) return std::max(rate, std::min(rate * kFactor, kHighest));
    return rate;
  }

  Sequences sequences_in(size_t samples) const {
    return {samples / task_.sequence_steps, task_.sequence_steps};
  }

  // A sample's row in the tables [members * count, ...]. Samples lie as `Sequences` says, and so a mirror
  // image comes right after its original.
  size_t row_of(const Minibatch& batch, size_t sample) const {
    const size_t entry =
        memory_ ? sample % batch.sequences.count * task_.sequence_steps + sample / batch.sequences.count
                : sample;
    // The binding checked `order`, but another Python thread could have changed it since.
    return batch.member * task_.count + std::min<size_t>(batch.order[entry], task_.count - 1);
  }

  // Fills a panel, from `first_row` on, with the first `used` columns of a table [members, count, width].
  void gather(const Panel& panel, const float* table, size_t width, size_t used, const Minibatch& batch,
              Span span, size_t first_row = 0) const {
    panel.at(span.first).from_row(first_row).gather(used, span, [&](size_t sample) {
      return table + row_of(batch, sample) * width;
    });
  }

  void gather_inputs(int side, const Minibatch& batch, Span span) const {
    const Side& own = sides_[side];
    const size_t units = task_.memory.units, features = own.network.forward.mlp.inputs() - units;
    if (memory_)
      own.inputs.at(span.first).gather(units, span, [&](size_t sample) { return memory_->outputs(sample); });
    if (side == kActor) gather(own.inputs, task_.features, task_.feature_width, features, batch, span, units);
    if (side == kCritic) gather(own.inputs, task_.critic_features, features, features, batch, span, units);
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

  void differentiate_memory(Team team, const Minibatch& batch) const {
    memory_->differentiate(team, batch.sequences, [&](const Tile& tile) {
      memory_norms_.data()[tile.number] = sum_of_squares(memory_->gradient(tile), tile.size);
    });
  }

  // Without `adam`, it only takes up the member's weights.
  void move_memory(Team team, Trainable trainable, const Adam* adam) const {
    const Trainable own = trainable.from(task_.memory_offset());
    team.each_stretch(memory_->tiles(), [&](const Tile& tile) {
      if (adam) adam->apply(own.from(tile.offset), tile.size, memory_->gradient(tile));
      memory_->take_weights(own.parameters, tile);
    });
  }

  void differentiate(int side, Team team, const Minibatch& batch) const {
    const Side& own = sides_[side];
    const Network& network = own.network;
    const float* parameters = batch.parameters + own.offset;
    auto loss = [&](Span span) {
      const size_t normal_width = 2 * task_.deviations();
      gather_inputs(side, batch, span);
      gather(own.samples, task_.samples, Task::kSampleWidth, Task::kSampleWidth, batch, span);
      if (side == kActor)
        gather(actions_, task_.actions, task_.action_width(), task_.action_width(), batch, span);
      if (side == kActor && task_.masks)
        gather(masks_, task_.masks, task_.logits(), task_.logits(), batch, span);
      if (side == kActor && task_.old_normals)
        gather(old_normals_, task_.old_normals, normal_width, normal_width, batch, span);
      network.forward.run(parameters, own.inputs, span);
      span.each_vector(
          [&](size_t sample) { side == kActor ? policy_loss(batch, sample) : value_loss(batch, sample); });
    };
    auto on_tile = [&](const Tile& tile) {
      float squared_norm = sum_of_squares(network.gradient(tile), tile.size);
      if (has_log_std(side, tile)) {
        float* gradient = log_std_gradient_.data();
        for (size_t row = 0; row < task_.deviations(); ++row) {
          gradient[row] = by_log_std_.sum(row, batch.size);
          if (task_.steps_deviations) gradient[row] /= std::exp(parameters[task_.actor.size() + row]);
        }
        squared_norm += sum_of_squares(gradient, task_.deviations());
      }
      own.squared_norms.data()[tile.number] = squared_norm;
    };
    network.differentiate(team, parameters, own.inputs, batch.size, loss, on_tile, [&](Span span) {
      if (memory_) pass_to_memory(side, parameters, span);
    });
  }

  // The log standard deviations go with the actor's first tile.
  static bool has_log_std(int side, const Tile& tile) { return side == kActor && tile.number == 0; }

  // Of one side's gradient, added to `total`. The memory's counts as the actor's.
  float squared_norm(int side, float total = 0) const {
    for (const Tile& tile : sides_[side].network.tiles)
      total += sides_[side].squared_norms.data()[tile.number];
    for (size_t tile = 0; memory_ && side == kActor && tile < memory_->tiles().size(); ++tile)
      total += memory_norms_.data()[tile];
    return total;
  }

  // Without `adam`, the gradient is dropped.
  void descend(int side, Team team, Trainable trainable, const Adam* adam) const {
    const Side& own = sides_[side];
    team.each_stretch(own.network.tiles, [&](const Tile& tile) {
      if (!adam) return void(std::fill_n(own.network.gradient(tile), tile.size, 0.f));
      adam->apply(trainable.from(own.offset + tile.offset), tile.size, own.network.gradient(tile));
      if (has_log_std(side, tile)) move_deviations(*adam, trainable.from(task_.actor.size()));
    });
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

  void take_metrics(float* totals) const {
    std::fill_n(totals, Task::kMetrics, 0.f);
    for (const Side& side : sides_) {
      for (size_t row = 0; row < Task::kMetrics; ++row) totals[row] += side.metrics.sum(row, task_.minibatch);
      side.metrics.clear();
    }
  }

  void value_loss(const Minibatch& batch, size_t sample) const {
    const Side& own = sides_[kCritic];
    const Strip samples = own.samples.at(sample);
    const float clip = batch.settings[Task::kValueClip];
    const Vector weight = samples[Task::kValid] / float(batch.size);
    const Vector value = own.network.forward.outputs().at(sample)[0], target = samples[Task::kTarget];
    const Vector before = samples[Task::kValue], moved = value - before;
    const Vector plain_error = value - target, clipped_error = before + clamp(moved, -clip, clip) - target;
    const Integers clipped =
        (moved * moved > clip * clip) & (clipped_error * clipped_error > plain_error * plain_error);
    const Vector error = clipped ? clipped_error : plain_error;
    own.metrics.at(sample)[Task::kValueLoss] += weight * error * error;
    const Vector slope = 2 * batch.settings[Task::kValueWeight] * weight * error;
    own.network.backward.by_outputs().at(sample)[0] = clipped ? Vector{} : slope;
  }

  void policy_loss(const Minibatch& batch, size_t sample) const {
    const Network& actor = sides_[kActor].network;
    const Strip outputs = actor.forward.outputs().at(sample), actions = actions_.at(sample);
    const Strip gradient = actor.backward.by_outputs().at(sample);
    const Strip entropies = entropies_.at(sample);
    const size_t logits = task_.logits();
    // Either head may have nothing to do. The two are independent, so their scores add up.
    const CategoricalHead choices{task_.categories, task_.masks ? masks_.at(sample) : Strip{}};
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
    const Side& own = sides_[kActor];
    const Vector counts = own.samples.at(sample)[Task::kValid] * (1.f - task_.mirror.played());
    const Vector weight = counts / float(batch.size / 2 * task_.action_width());
    const Vector loss = task_.mirror.loss(choices, own.network.backward.by_outputs().at(sample),
                                          own.network.forward.outputs().at(sample), task_.logits(),
                                          task_.actor.outputs(), by_mirror_loss_.at(sample));
    own.metrics.at(sample)[Task::kMirrorLoss] += weight * loss;
    return weight * batch.settings[Task::kMirrorWeight];
  }

  // Returns the loss's derivatives by the score.
  Score clipped_loss(const Minibatch& batch, size_t sample, const Score& score) const {
    const Strip samples = sides_[kActor].samples.at(sample), metrics = sides_[kActor].metrics.at(sample);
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
    const Strip means = sides_[kActor].network.forward.outputs().at(sample), old = old_normals_.at(sample);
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
  const Side sides_[2];
  const Panel actions_, masks_, old_normals_, entropies_, by_mirror_loss_;
  const Panel by_log_std_, kl_;  // Each sample's share in the latest minibatch.
  const Buffer log_std_gradient_;
  const std::unique_ptr<const Recurrence> memory_;  // Null if there is none.
  const Buffer memory_norms_;                       // The squared norm of each of its tiles' gradient.
};

}  // namespace corral
