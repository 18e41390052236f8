// Batches from replay, as every off-policy kernel takes them.
#pragma once

#include "panel.hpp"

namespace corral {

struct Transitions {
  // The columns have the order of `Outcomes` in Python.
  enum Outcome { kReward, kContinuing, kValid, kOutcomeWidth };

  size_t updates, batch, feature_width, action_width;
  const float *features, *next_features;  // [members, updates, batch, feature_width]
  const float* actions;                   // [members, updates, batch, action_width]
  const float* outcomes;                  // [members, updates, batch, kOutcomeWidth]

  // Where an update's batch starts in these tables, and in any other with the same leading axes.
  size_t first_sample(size_t member, size_t update) const { return (member * updates + update) * batch; }
};

// One batch of `Transitions` as panels.
struct Minibatch {
  explicit Minibatch(const Transitions& all)
      : all(all),
        inputs(all.feature_width + all.action_width, all.batch),
        next_inputs(all.feature_width + all.action_width, all.batch),
        outcomes(Transitions::kOutcomeWidth, all.batch) {}

  void gather(size_t first_sample, Span span) const {
    auto copy = [&](Strip strip, const float* table, size_t width) {
      strip.gather(width, span, table + first_sample * width);
    };
    copy(inputs.at(span.first), all.features, all.feature_width);
    copy(actions_in(inputs, span.first), all.actions, all.action_width);
    copy(next_inputs.at(span.first), all.next_features, all.feature_width);
    copy(outcomes.at(span.first), all.outcomes, Transitions::kOutcomeWidth);
  }

  Strip actions_in(const Panel& panel, size_t sample) const {
    return panel.at(sample).from_row(all.feature_width);
  }

  // Of a sample in a mean over the batch: 0 for padding, and for a slot that holds no transition.
  Vector weight(size_t sample) const { return outcomes.at(sample)[Transitions::kValid] / float(all.batch); }

  const Transitions& all;
  const Panel inputs;       // The features, and then the actions that were taken.
  const Panel next_inputs;  // The next features, and then room for actions.
  const Panel outcomes;
};

}  // namespace corral
