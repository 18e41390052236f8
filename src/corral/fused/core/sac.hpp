// SAC's updates. The losses are those of corral/algorithms/sac/losses.py, differentiated by hand.
// Each half of a team owns one critic and its target; they share the actor's work.
#pragma once

#include "mlp.hpp"
#include "population.hpp"
#include "threads.hpp"

namespace corral {

struct SacTask {
  // The columns have the order of `Outcomes`, `Settings` and `Totals` in Python.
  enum Outcome { kReward, kContinuing, kValid, kOutcomeWidth };
  enum Setting {
    kActorRate,
    kCriticRate,
    kTemperatureRate,
    kGamma,
    kTau,
    kRewardScale,
    kTargetEntropy,
    kSettings
  };
  enum Metric { kCriticLoss, kActorLoss, kEntropy, kValue, kExtraLoss, kMetrics };

  Population population;  // Each member: actor, two critics, log temperature.
  float* targets;         // [members, 2 * critic.size()]
  Mlp actor, critic;      // The actor gives means, then unbounded log standard deviations.
  size_t updates, batch;
  const float *features, *next_features;  // [members, updates, batch, feature_width()]
  const float* actions;                   // [members, updates, batch, action_width()], in [-1, 1].
  const float* outcomes;                  // [members, updates, batch, kOutcomeWidth]
  const float *noise, *next_noise;        // As `actions`, from a standard normal.
  const float* settings;                  // [members, kSettings]
  float* metrics;                         // [members, kMetrics], summed over the updates.

  size_t action_width() const { return actor.outputs() / 2; }
  // The actor reads the first of them. Any others are privileged.
  size_t feature_width() const { return critic.inputs() - action_width(); }
};

class SacRunner {
  using Task = SacTask;

 public:
  explicit SacRunner(const Task& task)
      : task_(task), halves_{Half(task), Half(task)}, next_actor_(task.actor) {
    for (size_t start = 0; start < task.batch; start += kBlock) blocks_.emplace_back(task, start);
  }

  void run(size_t member, Team team) {
    const Trainable trainable = task_.population[member];
    int64_t step = *trainable.steps;
    for (size_t index = 0; index < task_.updates; ++index) {
      const Update update{trainable,
                          task_.targets + member * 2 * task_.critic.size(),
                          task_.settings + member * Task::kSettings,
                          (member * task_.updates + index) * task_.batch,
                          ++step,
                          std::exp(trainable.parameters[task_.population.size - 1])};
      team.both([&](int half) { choose_actions(half, update); });
      team.both([&](int half) { value_next_actions(half, update); });
      team.both([&](int half) {
        train_critic(half, update);
        value_chosen_actions(half, update);
      });
      team.both([&](int half) { differentiate_actor(half, update); });
      team.both([&](int half) { train_actor(half, update); });
    }
    team.both([&](int half) {
      if (half == 1) return;
      *trainable.steps = step;
      hand_over(halves_[0].metrics, halves_[1].metrics, task_.metrics + member * Task::kMetrics);
    });
  }

 private:
  static constexpr float kLogStdCentre = -1.5f, kLogStdRadius = 3.5f;

  struct Update {
    Trainable trainable;
    float* targets;
    const float* settings;
    size_t first_sample;
    int64_t step;
    float temperature;
  };

  // Actions drawn from the policy.
  struct Draw {
    explicit Draw(size_t width) : noise(width), actions(width) {}
    Panel noise, actions, log_probability{1};
  };

  struct Block {
    Block(const Task& task, size_t start)
        : start(start),
          count(std::min(kBlock, task.batch - start)),
          actor(task.actor),
          chosen(task.action_width()),
          next(task.action_width()),
          action_slopes{Panel(task.action_width()), Panel(task.action_width())} {}
    size_t start, count;
    Forward actor;
    Draw chosen, next;
    Panel outcomes{Task::kOutcomeWidth}, values{2}, next_values{2};
    Panel action_slopes[2];  // Each critic's derivative by the chosen actions.
  };

  struct alignas(64) Half {
    explicit Half(const Task& task)
        : critic(task.critic),
          critic_backward(task.critic),
          actor_backward(task.actor),
          critic_gradient(Buffer::zeros(task.critic.size())),
          actor_gradient(Buffer::zeros(task.actor.size())) {}
    Forward critic;
    Backward critic_backward, actor_backward;
    Buffer critic_gradient, actor_gradient;
    float temperature_gradient = 0, metrics[Task::kMetrics] = {};
  };

  void gather(const Panel& panel, size_t first_row, const float* table, size_t width, const Block& block,
              const Update& update) const {
    panel.gather(first_row, width, block.count, table + (update.first_sample + block.start) * width);
  }

  size_t critic_offset(int half) const { return task_.actor.size() + half * task_.critic.size(); }

  Vector weight(const Block& block, size_t column) const {
    return block.outcomes.get(Task::kValid, column) / float(task_.batch);
  }

  // Half 0 draws actions for the next observations, and half 1 for the present ones.
  void choose_actions(int half, const Update& update) {
    const size_t width = task_.action_width();
    for (Block& block : blocks_) {
      Forward& actor = half ? block.actor : next_actor_;
      const Draw& draw = half ? block.chosen : block.next;
      if (half == 0) gather(block.outcomes, 0, task_.outcomes, Task::kOutcomeWidth, block, update);
      const size_t stride = task_.feature_width();
      const float* first =
          (half ? task_.features : task_.next_features) + (update.first_sample + block.start) * stride;
      actor.input().gather(0, task_.actor.inputs(), block.count,
                           [=](size_t column) { return first + column * stride; });
      gather(draw.noise, 0, half ? task_.noise : task_.next_noise, width, block, update);
      const Panel& outputs = actor.run(update.trainable.parameters, block.count);
      for (size_t column = 0; column < block.count; column += kLanes) {
        Vector log_probability{};
        for (size_t index = 0; index < width; ++index) {
          const Vector log_std = kLogStdCentre + kLogStdRadius * tanh(outputs.get(width + index, column));
          const Vector noise = draw.noise.get(index, column);
          const Vector raw = outputs.get(index, column) + exp(log_std) * noise, size = raw < 0.f ? -raw : raw;
          const Vector log_slope =
              2.f * (kLog2 - size - log(1.f + exp(-2.f * size)));  // log(1 - tanh(raw)^2)
          log_probability -= 0.5f * noise * noise + log_std + kHalfLog2Pi + log_slope;
          draw.actions.set(index, column, tanh(raw));
        }
        draw.log_probability.set(0, column, log_probability);
      }
    }
  }

  // Runs a critic on a block's observations from `features`, with drawn actions or else the stored ones.
  const Panel& run_critic(int half, const float* parameters, const float* features, const Draw* draw,
                          const Block& block, const Update& update) {
    Forward& critic = halves_[half].critic;
    const size_t inputs = task_.feature_width(), width = task_.action_width();
    gather(critic.input(), 0, features, inputs, block, update);
    if (draw) {
      std::copy_n(draw->actions.row(0), width * kBlock, critic.input().row(inputs));
    } else {
      gather(critic.input(), inputs, task_.actions, width, block, update);
    }
    return critic.run(parameters, block.count);
  }

  void value_next_actions(int half, const Update& update) {
    const float* target = update.targets + half * task_.critic.size();
    for (Block& block : blocks_) {
      const Panel& values = run_critic(half, target, task_.next_features, &block.next, block, update);
      std::copy_n(values.row(0), kBlock, block.next_values.row(half));
    }
  }

  void train_critic(int half, const Update& update) {
    Half& own = halves_[half];
    const float* parameters = update.trainable.parameters + critic_offset(half);
    for (Block& block : blocks_) {
      const Panel& values = run_critic(half, parameters, task_.features, nullptr, block, update);
      for (size_t column = 0; column < block.count; column += kLanes) {
        const Vector one = block.next_values.get(0, column), other = block.next_values.get(1, column);
        const Vector soft =
            (one < other ? one : other) - update.temperature * block.next.log_probability.get(0, column);
        const Vector target =
            update.settings[Task::kRewardScale] * block.outcomes.get(Task::kReward, column) +
            update.settings[Task::kGamma] * block.outcomes.get(Task::kContinuing, column) * soft;
        const Vector error = values.get(0, column) - target, slope = weight(block, column) * error;
        own.critic_backward.output_gradient().set(0, column, slope);
        own.metrics[Task::kCriticLoss] += 0.5f * sum(slope * error);
      }
      own.critic_backward.to_parameters(own.critic, parameters, own.critic_gradient.data());
    }
    const size_t size = task_.critic.size();
    Adam{update.step, update.settings[Task::kCriticRate], 1e-8f}.apply(update.trainable, critic_offset(half),
                                                                       size, own.critic_gradient.data());
    follow(update.targets + half * size, update.trainable.parameters + critic_offset(half), size,
           update.settings[Task::kTau]);
  }

  static void follow(float* __restrict target, const float* __restrict source, size_t size, float tau) {
    for (size_t index = 0; index < size; ++index) target[index] += tau * (source[index] - target[index]);
  }

  void value_chosen_actions(int half, const Update& update) {
    Half& own = halves_[half];
    const float* parameters = update.trainable.parameters + critic_offset(half);
    for (Block& block : blocks_) {
      const Panel& values = run_critic(half, parameters, task_.features, &block.chosen, block, update);
      std::copy_n(values.row(0), kBlock, block.values.row(half));
      std::fill_n(own.critic_backward.output_gradient().row(0), kBlock, 1.f);
      const Panel& slopes = own.critic_backward.to_inputs(own.critic, parameters, task_.feature_width());
      std::copy_n(slopes.row(0), task_.action_width() * kBlock, block.action_slopes[half].row(0));
    }
  }

  // The halves take turns at the blocks. Half 1 starts, since its cache holds the actor's activations.
  void differentiate_actor(int half, const Update& update) {
    Half& own = halves_[half];
    const size_t width = task_.action_width();
    const Panel& gradient = own.actor_backward.output_gradient();
    for (size_t position = 1 - half; position < blocks_.size(); position += 2) {
      const Block& block = blocks_[position];
      for (size_t column = 0; column < block.count; column += kLanes) {
        const Integers first = block.values.get(0, column) < block.values.get(1, column);
        const Vector value = first ? block.values.get(0, column) : block.values.get(1, column);
        const Vector share = weight(block, column),
                     log_probability = block.chosen.log_probability.get(0, column);
        for (size_t index = 0; index < width; ++index) {
          const Vector action = block.chosen.actions.get(index, column);
          const Vector slope =
              first ? block.action_slopes[0].get(index, column) : block.action_slopes[1].get(index, column);
          const Vector by_raw = share * (2.f * update.temperature * action - slope * (1.f - action * action));
          const Vector bounded = tanh(block.actor.activations.back().get(width + index, column));
          const Vector deviation =
              exp(kLogStdCentre + kLogStdRadius * bounded) * block.chosen.noise.get(index, column);
          const Vector by_log_std = by_raw * deviation - share * update.temperature;
          gradient.set(index, column, by_raw);
          gradient.set(width + index, column, by_log_std * kLogStdRadius * (1.f - bounded * bounded));
        }
        own.temperature_gradient -= sum(share * (log_probability + update.settings[Task::kTargetEntropy]));
        own.metrics[Task::kActorLoss] += sum(share * (update.temperature * log_probability - value));
        own.metrics[Task::kEntropy] -= sum(share * log_probability);
        own.metrics[Task::kValue] += sum(share * value);
      }
      own.actor_backward.to_parameters(block.actor, update.trainable.parameters, own.actor_gradient.data());
    }
  }

  // Each half updates half of the actor's parameters.
  void train_actor(int half, const Update& update) {
    const size_t middle = task_.actor.size() / 2, offset = half * middle;
    const size_t size = half ? task_.actor.size() - middle : middle;
    float* __restrict gradient = halves_[1].actor_gradient.data() + offset;
    if (blocks_.size() > 1) {
      float* __restrict other = halves_[0].actor_gradient.data() + offset;
      for (size_t index = 0; index < size; ++index) gradient[index] += std::exchange(other[index], 0.f);
    }
    Adam{update.step, update.settings[Task::kActorRate], 1e-8f}.apply(update.trainable, offset, size,
                                                                      gradient);
    if (half == 1) return;
    float slope = std::exchange(halves_[0].temperature_gradient, 0.f) +
                  std::exchange(halves_[1].temperature_gradient, 0.f);
    Adam{update.step, update.settings[Task::kTemperatureRate], 1e-8f}.apply(
        update.trainable, task_.population.size - 1, 1, &slope);
  }

  const Task& task_;
  Half halves_[2];
  Forward next_actor_;
  std::vector<Block> blocks_;
};

}  // namespace corral
