// DQN's updates. The loss is that of corral/algorithms/dqn/algorithm.py, differentiated by hand.
#pragma once

#include "network.hpp"
#include "optimiser.hpp"
#include "replay.hpp"
#include "value_heads.hpp"

namespace corral {

// A network's outputs as `atoms` rows for each action, and with duelling as many more for the state. Each
// function works on one vector of samples, whose actions are whole numbers in floats.
struct ActionHeads {
  size_t actions;
  bool duelling;
  ValueHead head;

  size_t outputs() const { return (actions + duelling) * head.atoms; }

  // Adds the state's rows to each action's advantages, less their mean (Wang et al. 2016, eq. 9).
  void combine(Strip outputs) const {
    for (size_t atom = 0; duelling && atom < head.atoms; ++atom) {
      Vector total{};
      for (size_t action = 0; action < actions; ++action) total += outputs[row(action, atom)];
      const Vector shift = outputs[row(actions, atom)] - total / float(actions);
      for (size_t action = 0; action < actions; ++action) outputs[row(action, atom)] += shift;
    }
  }

  // The first of the best among the actions for which is_legal(action) holds. `scratch` needs `atoms` rows.
  template <class IsLegal>
  Vector best(Strip outputs, IsLegal is_legal, Strip scratch) const {
    Vector chosen{}, highest = splat(-INFINITY);
    for (size_t action = 0; action < actions; ++action) {
      const Vector own = value(outputs.from_row(row(action, 0)), scratch);
      const Integers is_better = is_legal(action) & (own > highest);
      chosen = is_better ? splat(float(action)) : chosen;
      highest = is_better ? own : highest;
    }
    return chosen;
  }

  // Copies the rows of each sample's action.
  void select(Strip outputs, Vector chosen, Strip result) const {
    for (size_t atom = 0; atom < head.atoms; ++atom) {
      Vector found{};
      for (size_t action = 0; action < actions; ++action) {
        found = chosen == float(action) ? outputs[row(action, atom)] : found;
      }
      result[atom] = found;
    }
  }

  // Turns the gradient by what `combine` and then `select` gave into that by the network's outputs.
  void differentiate(Strip by_selected, Vector chosen, Strip gradient) const {
    for (size_t atom = 0; atom < head.atoms; ++atom) {
      const Vector slope = by_selected[atom], through_mean = duelling ? slope / float(actions) : Vector{};
      for (size_t action = 0; action < actions; ++action) {
        gradient[row(action, atom)] = (chosen == float(action) ? slope : Vector{}) - through_mean;
      }
      if (duelling) gradient[row(actions, atom)] = slope;
    }
  }

  // Of one action's rows, which stay as they are.
  Vector value(Strip own, Strip scratch) const {
    for (size_t atom = 0; atom < head.atoms; ++atom) scratch[atom] = own[atom];
    return head.value(scratch);
  }

  size_t row(size_t action, size_t atom) const { return action * head.atoms + atom; }
};

struct DqnTask {
  // The columns have the order of `KernelSettings` and `KernelTotals` in Python.
  enum Setting { kRate, kGamma, kTau, kHuberDelta, kSettings };
  enum Metric { kLoss, kValue, kMetrics };

  Mlp mlp;  // It reads the first features.
  ActionHeads heads;
  bool is_double;
  Population population;  // Each member: the network, and then its target.
  int64_t* steps;         // [members, 1]
  Transitions transitions;
  size_t mask_width;       // The number of actions, or 0 if all are legal.
  const float* next_mask;  // [members, updates, batch, mask_width], 1 for a legal action.
  const float* weights;    // [members, updates, batch], of the samples' losses.
  size_t first_update;     // The target moves in the updates whose number `target_period` divides.
  size_t target_period;
  const float* settings;  // [members, kSettings]
  float* errors;          // [members, updates, batch], how far each value was from its target.
  float* metrics;         // [members, kMetrics], summed over the updates.
};

class DqnRunner {
  using Task = DqnTask;

 public:
  DqnRunner(const Task& task, size_t team_size)
      : task_(task),
        heads_(task.heads),
        samples_(task.transitions.batch),
        batch_(task.transitions),
        network_(task.mlp, team_size),
        target_(task.mlp, Team::wave(team_size)),
        next_mask_(task.mask_width, Team::wave(team_size)),
        weights_(1, Team::wave(team_size)),
        following_(heads_.head.atoms, Team::wave(team_size)),
        taken_(heads_.head.atoms, Team::wave(team_size)),
        scratch_(heads_.head.atoms, Team::wave(team_size)),
        metrics_(Task::kMetrics, samples_) {
    metrics_.clear();
  }

  void run(size_t member, Team team) const {
    const Trainable trainable = task_.population[member];
    const float* settings = task_.settings + member * Task::kSettings;
    float* target = trainable.parameters + task_.mlp.size();
    int64_t step = task_.steps[member];
    for (size_t index = 0; index < task_.transitions.updates; ++index) {
      const size_t first_sample = task_.transitions.first_sample(member, index);
      auto loss = [&](Span span) {
        gather(first_sample, span);
        judge_next(trainable.parameters, target, span);
        network_.forward.run(trainable.parameters, batch_.inputs, span);
        span.each_vector([&](size_t sample) {
          const Vector error = differentiate_loss(settings, sample);
          const size_t lanes = std::min(kLanes, samples_ - sample);
          std::memcpy(task_.errors + first_sample + sample, &error, lanes * sizeof(float));
        });
      };
      const Adam adam(++step, settings[Task::kRate], kAdamEpsilon);
      const bool moves_target = (task_.first_update + index) % task_.target_period == 0;
      network_.differentiate(
          team, trainable.parameters, batch_.inputs, samples_, loss, [&](const Tile& tile) {
            const Trainable own = trainable.from(tile.offset);
            adam.apply(own, tile.size, network_.gradient(tile));
            if (moves_target) follow(target + tile.offset, own.parameters, tile.size, settings[Task::kTau]);
          });
    }
    team.once([&] {
      task_.steps[member] = step;
      float* totals = task_.metrics + member * Task::kMetrics;
      for (auto metric : {Task::kLoss, Task::kValue}) totals[metric] = metrics_.sum(metric, samples_);
      metrics_.clear();
    });
  }

 private:
  static constexpr float kAdamEpsilon = 1e-8f;

  void gather(size_t first_sample, Span span) const {
    const size_t width = task_.mask_width;
    batch_.gather(first_sample, span);
    next_mask_.at(span.first).gather(width, span, task_.next_mask + first_sample * width);
    weights_.at(span.first).gather(1, span, task_.weights + first_sample);
  }

  // Leaves in `following_` the target network's rows for the best next action.
  void judge_next(const float* parameters, const float* target, Span span) const {
    target_.run(target, batch_.next_inputs, span);
    if (task_.is_double) network_.forward.run(parameters, batch_.next_inputs, span);
    span.each_vector([&](size_t sample) {
      const Strip judged = target_.outputs().at(sample), mask = next_mask_.at(sample);
      const Strip choosing = task_.is_double ? network_.forward.outputs().at(sample) : judged;
      heads_.combine(judged);
      if (task_.is_double) heads_.combine(choosing);
      auto is_legal = [&](size_t action) { return task_.mask_width ? mask[action] > 0.f : ~Integers{}; };
      heads_.select(judged, heads_.best(choosing, is_legal, scratch_.at(sample)), following_.at(sample));
    });
  }

  // Writes the gradient by the network's outputs, and returns the sizes of the errors.
  Vector differentiate_loss(const float* settings, size_t sample) const {
    const Strip outputs = network_.forward.outputs().at(sample), outcomes = batch_.outcomes.at(sample);
    const Strip taken = taken_.at(sample), following = following_.at(sample), slopes = scratch_.at(sample);
    const Vector action = batch_.actions_in(batch_.inputs, sample)[0];
    const Backup backup{outcomes[Transitions::kReward],
                        settings[Task::kGamma] * outcomes[Transitions::kContinuing],
                        batch_.weight(sample) * weights_.at(sample)[0]};
    heads_.combine(outputs);
    heads_.select(outputs, action, taken);
    const Vector value = heads_.value(taken, scratch_.at(sample));
    const Vector error = value - (backup.shift + backup.discount * heads_.head.value(following));

    Vector loss;
    if (heads_.head.atoms == 1) {
      const Vector limited = clamp(error, -settings[Task::kHuberDelta], settings[Task::kHuberDelta]);
      slopes[0] = backup.weight * limited;
      loss = limited * (error - 0.5f * limited);
    } else {
      loss = heads_.head.loss(taken, backup, [=](size_t atom) { return following[atom]; }, slopes);
    }
    heads_.differentiate(slopes, action, network_.backward.by_outputs().at(sample));
    metrics_.at(sample)[Task::kLoss] += backup.weight * loss;
    metrics_.at(sample)[Task::kValue] += batch_.weight(sample) * value;
    return error < 0.f ? -error : error;
  }

  const Task& task_;
  const ActionHeads heads_;
  const size_t samples_;
  const Minibatch batch_;
  const Network network_;
  const Forward target_;
  const Panel next_mask_, weights_;
  const Panel following_, taken_, scratch_;  // One action's rows each.
  const Panel metrics_;
};

}  // namespace corral
