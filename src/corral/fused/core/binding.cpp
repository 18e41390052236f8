// The boundary with Python. Every size is checked here, so no call can make a kernel leave its arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "inference.hpp"
#include "ppo.hpp"
#include "sac.hpp"

namespace nb = nanobind;

namespace corral {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Input = Array<const float>;
using Output = Array<float>;
using Sizes = std::vector<size_t>;

// Small enough that no sum of products of sizes can overflow.
constexpr size_t kLargestSize = size_t{1} << 24, kMostLayers = 1024;

void require(bool holds, const char* problem) {
  if (!holds) throw nb::value_error(problem);
}

template <class T>
size_t extent(const Array<T>& array, size_t axis) {
  require(axis < array.ndim(), "an array has too few axes");
  return array.shape(axis);
}

template <class T>
T* checked(const Array<T>& array, const char* name, std::initializer_list<size_t> shape) {
  bool same = array.ndim() == shape.size();
  for (size_t axis = 0; same && axis < shape.size(); ++axis) same = array.shape(axis) == shape.begin()[axis];
  if (!same) {
    std::string problem = std::string(name) + " must have the shape";
    for (size_t size : shape) problem += " " + std::to_string(size);
    throw nb::value_error(problem.c_str());
  }
  require(reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0, "an array is not aligned");
  return array.data();
}

Activation checked_activation(const std::string& name) {
  if (name == "tanh") return Activation::kTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "elu") return Activation::kElu;
  require(name == "silu", "activation must be tanh, relu, elu or silu");
  return Activation::kSilu;
}

Mlp checked_mlp(const Sizes& sizes, const std::string& activation) {
  require(sizes.size() >= 2 && sizes.size() <= kMostLayers, "a network needs 2 to 1024 sizes");
  for (size_t size : sizes) require(size >= 1 && size <= kLargestSize, "a layer's size is out of range");
  return {sizes, checked_activation(activation)};
}

Population checked_population(size_t size, Output parameters, Output first, Output second,
                              Array<int64_t> steps) {
  const size_t members = extent(parameters, 0);
  return {members,
          size,
          checked(parameters, "parameters", {members, size}),
          checked(first, "first_moments", {members, size}),
          checked(second, "second_moments", {members, size}),
          checked(steps, "optimiser_steps", {members})};
}

template <class Runner, class Task>
void launch(const Task& task, size_t jobs, size_t threads, bool in_halves = true) {
  require(threads >= 1, "threads must be at least 1");
  nb::gil_scoped_release release;
  spread<Runner>(task, jobs, threads, in_halves);
}

void forward(const Sizes& sizes, const std::string& activation, Input parameters,
             Array<const int64_t> members, Input features, Output outputs, size_t threads) {
  const Mlp mlp = checked_mlp(sizes, activation);
  const size_t population = extent(parameters, 0), rows = extent(members, 0);
  const int64_t* owners = checked(members, "members", {rows});
  const InferenceTask task{mlp,
                           checked(parameters, "parameters", {population, mlp.size()}),
                           rows,
                           Sizes(owners, owners + rows),
                           checked(features, "features", {rows, mlp.inputs()}),
                           checked(outputs, "outputs", {rows, mlp.outputs()})};
  for (size_t member : task.members) require(member < population, "a member index is out of range");
  launch<InferenceRunner>(task, round_up(rows, task.kRowsPerJob) / task.kRowsPerJob, threads, false);
}

void ppo(const Sizes& actor, const Sizes& critic, const std::string& activation, const Sizes& categories,
         Output parameters, Output first, Output second, Array<int64_t> steps, Output adapted_rate,
         Input features, Input actions, Input samples, Array<const uint32_t> order, size_t minibatch,
         Input settings, Output totals, size_t threads) {
  PpoTask task{{}, checked_mlp(actor, activation), checked_mlp(critic, activation), categories};
  require(task.critic.inputs() >= task.actor.inputs() && task.critic.outputs() == 1,
          "the critic must take the actor's inputs and give one value");
  size_t logits = 0;
  for (size_t size : categories) {
    require(size >= 1 && size <= kLargestSize, "a choice's size is out of range");
    logits += size;
  }
  require(categories.empty() || logits == task.actor.outputs(), "the actor must give one logit per category");
  task.population =
      checked_population(task.policy_size() + task.critic.size(), parameters, first, second, steps);
  const size_t members = task.population.members, count = task.count = extent(features, 1);
  require(minibatch >= 1, "minibatch must be at least 1");
  task.epochs = extent(order, 1);
  task.minibatch = std::min(minibatch, count);
  task.features = checked(features, "features", {members, count, task.critic.inputs()});
  task.actions = checked(actions, "actions", {members, count, task.action_width()});
  task.samples = checked(samples, "samples", {members, count, PpoTask::kSampleWidth});
  task.order = checked(order, "order", {members, task.epochs, count});
  task.settings = checked(settings, "settings", {members, PpoTask::kSettings});
  task.adapted_rates = checked(adapted_rate, "adapted_rate", {members});
  task.metrics = checked(totals, "totals", {members, PpoTask::kMetrics});
  require(order.size() == 0 || *std::max_element(task.order, task.order + order.size()) < count,
          "order has an index out of range");
  launch<PpoRunner>(task, members, threads);
}

void sac(const Sizes& actor, const Sizes& critic, const std::string& activation, Output parameters,
         Output first, Output second, Array<int64_t> steps, Output targets, Input features,
         Input next_features, Input actions, Input outcomes, Input noise, Input next_noise, Input settings,
         Output totals, size_t threads) {
  SacTask task{{}, nullptr, checked_mlp(actor, activation), checked_mlp(critic, activation)};
  const size_t inputs = task.feature_width(), width = task.action_width();
  require(task.actor.outputs() == 2 * width, "the actor must give a mean and a deviation per action");
  require(task.critic.inputs() >= task.actor.inputs() + width && task.critic.outputs() == 1,
          "the critic must take the actor's inputs and an action, and give one value");
  task.population =
      checked_population(task.actor.size() + 2 * task.critic.size() + 1, parameters, first, second, steps);
  const size_t members = task.population.members;
  const size_t updates = task.updates = extent(features, 1), batch = task.batch = extent(features, 2);
  require(batch <= kLargestSize, "the batch is too large");
  task.targets = checked(targets, "targets", {members, 2 * task.critic.size()});
  task.features = checked(features, "features", {members, updates, batch, inputs});
  task.next_features = checked(next_features, "next_features", {members, updates, batch, inputs});
  task.actions = checked(actions, "actions", {members, updates, batch, width});
  task.outcomes = checked(outcomes, "outcomes", {members, updates, batch, SacTask::kOutcomeWidth});
  task.noise = checked(noise, "noise", {members, updates, batch, width});
  task.next_noise = checked(next_noise, "next_noise", {members, updates, batch, width});
  task.settings = checked(settings, "settings", {members, SacTask::kSettings});
  task.metrics = checked(totals, "totals", {members, SacTask::kMetrics});
  launch<SacRunner>(task, members, threads);
}

// How many of baseline, AVX2 and AVX-512 this processor runs.
int instruction_sets() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  return wide ? 3 : 2;
#else
  return 1;
#endif
}

// Without `noconvert`, a wrong dtype or stride would be copied, and the results written to the copy.
template <class Function, class... Names>
void define(nb::module_& module, const char* name, Function function, Names... arguments) {
  module.def(name, function, nb::arg(arguments).noconvert()...);
}

}  // namespace
}  // namespace corral

#define CORRAL_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

CORRAL_DEFINE_MODULE(CORRAL_MODULE, module) {
  corral::define(module, "forward", &corral::forward, "sizes", "activation", "parameters", "members",
                 "features", "outputs", "threads");
  corral::define(module, "ppo", &corral::ppo, "actor", "critic", "activation", "categories", "parameters",
                 "first_moments", "second_moments", "optimiser_steps", "adapted_rate", "features", "actions",
                 "samples", "order", "minibatch", "settings", "totals", "threads");
  corral::define(module, "sac", &corral::sac, "actor", "critic", "activation", "parameters", "first_moments",
                 "second_moments", "optimiser_steps", "targets", "features", "next_features", "actions",
                 "outcomes", "noise", "next_noise", "settings", "totals", "threads");
  module.def("instruction_sets", &corral::instruction_sets);
}
