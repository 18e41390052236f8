// The boundary with Python. Every size is checked here, so no call can make a kernel leave its arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "dqn.hpp"
#include "imitation.hpp"
#include "inference.hpp"
#include "ppo.hpp"
#include "sac.hpp"
#include "td3.hpp"

namespace nb = nanobind;

namespace corral {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Input = Array<const float>;
using Output = Array<float>;
using Sizes = std::vector<size_t>;

// Small enough that no sum of products of sizes can overflow.
constexpr size_t kLargestSize = size_t{1} << 24, kMostLayers = 1024, kMostThreads = 1024;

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

Mlp checked_mlp(const Sizes& sizes, const std::string& activation, bool normalises_layers = false) {
  require(sizes.size() >= 2 && sizes.size() <= kMostLayers, "a network needs 2 to 1024 sizes");
  for (size_t size : sizes) require(size >= 1 && size <= kLargestSize, "a layer's size is out of range");
  return {sizes, checked_activation(activation), normalises_layers};
}

// `sizes` are its inputs, units and layers.
Memory checked_memory(const std::string& kind, const Sizes& sizes) {
  require(kind == "gru" || kind == "lstm", "a memory must be a gru or an lstm");
  require(sizes.size() == 3, "a memory has three sizes");
  for (size_t size : sizes) require(size <= kLargestSize, "a memory's size is out of range");
  require(sizes[1] >= 1 && sizes[2] >= 1 && sizes[2] <= kMostLayers,
          "a memory needs units, and 1 to 1024 layers");
  return {kind == "lstm", sizes[0], sizes[1], sizes[2]};
}

// Read as bytes, since an array may hold others than 0 and 1.
const uint8_t* checked_starts(Array<const bool> starts, std::initializer_list<size_t> shape) {
  return reinterpret_cast<const uint8_t*>(checked(starts, "starts", shape));
}

// Each row's member, of so many.
Sizes checked_members(Array<const int64_t> members, size_t population) {
  const size_t rows = extent(members, 0);
  const int64_t* given = checked(members, "members", {rows});
  const Sizes owners(given, given + rows);
  for (size_t member : owners) require(member < population, "a member index is out of range");
  return owners;
}

Population checked_population(size_t size, Output parameters, Output first, Output second) {
  const size_t members = extent(parameters, 0);
  return {
      members,
      size,
      {checked(parameters, "parameters", {members, size}), checked(first, "first_moments", {members, size}),
       checked(second, "second_moments", {members, size})}};
}

Transitions checked_transitions(size_t members, size_t feature_width, size_t action_width, Input features,
                                Input next_features, Input actions, Input outcomes) {
  const size_t updates = extent(features, 1), batch = extent(features, 2);
  require(batch >= 1 && batch <= kLargestSize, "the batch's size is out of range");
  return {updates,
          batch,
          feature_width,
          action_width,
          checked(features, "features", {members, updates, batch, feature_width}),
          checked(next_features, "next_features", {members, updates, batch, feature_width}),
          checked(actions, "actions", {members, updates, batch, action_width}),
          checked(outcomes, "outcomes", {members, updates, batch, Transitions::kOutcomeWidth})};
}

template <class Runner, class Task>
void launch(const Task& task, size_t jobs, size_t threads) {
  require(threads >= 1 && threads <= kMostThreads, "threads must be from 1 to 1024");
  nb::gil_scoped_release release;
  spread<Runner>(task, jobs, threads);
}

// For jobs of `Task::kRowsPerJob` rows, which take no team.
template <class Runner, class Task>
void launch_by_rows(const Task& task, size_t threads) {
  const size_t jobs = divide_up(task.rows, Task::kRowsPerJob);
  launch<Runner>(task, jobs, std::min(threads, std::max<size_t>(jobs, 1)));
}

void forward(const Sizes& sizes, const std::string& activation, bool normalises_layers, Input parameters,
             Array<const int64_t> members, Input features, Output outputs, size_t threads) {
  const Mlp mlp = checked_mlp(sizes, activation, normalises_layers);
  const size_t population = extent(parameters, 0), rows = extent(members, 0);
  const InferenceTask task{mlp,
                           checked(parameters, "parameters", {population, mlp.size()}),
                           rows,
                           checked_members(members, population),
                           checked(features, "features", {rows, mlp.inputs()}),
                           checked(outputs, "outputs", {rows, mlp.outputs()})};
  launch_by_rows<InferenceRunner>(task, threads);
}

void remember(const std::string& kind, const Sizes& sizes, Input parameters, Array<const int64_t> members,
              Input features, Array<const bool> starts, Input first_states, Output states, Output inputs,
              size_t threads) {
  const Memory memory = checked_memory(kind, sizes);
  const size_t population = extent(parameters, 0), rows = extent(members, 0);
  const size_t steps = extent(features, 1), width = extent(features, 2);
  require(width >= memory.inputs, "features must hold the memory's inputs");
  const RememberingTask task{memory,
                             checked(parameters, "parameters", {population, memory.size()}),
                             rows,
                             steps,
                             width,
                             checked_members(members, population),
                             checked(features, "features", {rows, steps, width}),
                             starts.is_valid() ? checked_starts(starts, {rows, steps}) : nullptr,
                             checked(first_states, "first_states", {rows, memory.width()}),
                             checked(states, "states", {rows, steps, memory.width()}),
                             checked(inputs, "inputs", {rows, steps, memory.units + width})};
  launch_by_rows<RememberingRunner>(task, threads);
}

Mirror checked_mirror(const PpoTask& task, Array<const int64_t> sources, Input signs, Input offsets) {
  const size_t width = task.actor.outputs();
  const int64_t* own = checked(sources, "mirror_sources", {width});
  const size_t pair = 2 * task.sequence_steps;
  require(task.count % pair == 0 && task.minibatch % pair == 0, "mirrored samples must come in pairs");
  require(std::all_of(own, own + width, [=](size_t source) { return source < width; }),
          "mirror_sources has an index out of range");
  return {own, checked(signs, "mirror_signs", {width}), checked(offsets, "mirror_offsets", {width})};
}

void ppo(const ActorCriticTask& common, Output adapted_rate, Input old_normals,
         Array<const int64_t> mirror_sources, Input mirror_signs, Input mirror_offsets, Input settings,
         float adam_epsilon, bool clips_apart, bool steps_deviations, bool adapts_at_once, bool holds_actor,
         Output totals, size_t threads) {
  PpoTask task{common};
  const size_t members = task.population.members;
  if (old_normals.is_valid()) {
    require(task.categories.empty(), "old_normals is for continuous actions alone");
    task.old_normals = checked(old_normals, "old_normals", {members, task.count, 2 * task.deviations()});
  }
  if (mirror_sources.is_valid())
    task.mirror = checked_mirror(task, mirror_sources, mirror_signs, mirror_offsets);
  task.settings = checked(settings, "settings", {members, PpoTask::kSettings});
  task.adam_epsilon = adam_epsilon;
  task.clips_apart = clips_apart;
  task.steps_deviations = steps_deviations;
  task.adapts_at_once = adapts_at_once;
  task.holds_actor = holds_actor;
  task.adapted_rates = checked(adapted_rate, "adapted_rate", {members});
  task.metrics = checked(totals, "totals", {members, PpoTask::kMetrics});
  launch<PpoRunner>(task, members, threads);
}

void imitate(const ActorCriticTask& common, bool is_bounded, Input settings, Output totals, size_t threads) {
  const size_t members = common.population.members;
  const ImitationTask task{common, checked(settings, "settings", {members, ImitationTask::kSettings}),
                           checked(totals, "totals", {members, ImitationTask::kMetrics}), is_bounded};
  launch<ImitationRunner>(task, members, threads);
}

void sac(const Sizes& actor, const Sizes& critic, const std::string& activation, bool normalises_layers,
         float value_limit, Output parameters, Output first, Output second, Array<int64_t> steps,
         Output targets, Input features, Input next_features, Input actions, Input outcomes, Input noise,
         Input next_noise, size_t first_update, size_t policy_delay, Input settings, Output totals,
         size_t threads) {
  SacTask task{};
  task.actor = checked_mlp(actor, activation, normalises_layers);
  task.critic = checked_mlp(critic, activation, normalises_layers);
  const size_t width = task.actor.outputs() / 2;
  require(task.actor.outputs() == 2 * width, "the actor must give a mean and a deviation per action");
  require(task.critic.inputs() >= task.actor.inputs() + width,
          "the critic must take the actor's inputs and an action");
  require(policy_delay >= 1 && policy_delay <= kLargestSize, "policy_delay is out of range");
  task.head = {task.critic.outputs(), -value_limit, value_limit};
  task.population =
      checked_population(task.actor.size() + 2 * task.critic.size() + 1, parameters, first, second);
  const size_t members = task.population.members;
  task.transitions = checked_transitions(members, task.critic.inputs() - width, width, features,
                                         next_features, actions, outcomes);
  const size_t updates = task.transitions.updates, batch = task.transitions.batch;
  task.steps = checked(steps, "optimiser_steps", {members});
  task.targets = checked(targets, "targets", {members, 2 * task.critic.size()});
  task.noise = checked(noise, "noise", {members, updates, batch, width});
  task.next_noise = checked(next_noise, "next_noise", {members, updates, batch, width});
  task.first_update = first_update;
  task.policy_delay = policy_delay;
  task.settings = checked(settings, "settings", {members, SacTask::kSettings});
  task.metrics = checked(totals, "totals", {members, SacTask::kMetrics});
  launch<SacRunner>(task, members, threads);
}

void td3(const Sizes& actor, const Sizes& critic, Output parameters, Output first, Output second,
         Array<int64_t> steps, Input features, Input next_features, Input actions, Input outcomes,
         Input noise, size_t first_update, size_t policy_delay, Input settings, Output totals,
         size_t threads) {
  Td3Task task{};
  task.actor = checked_mlp(actor, "relu");
  task.critic = checked_mlp(critic, "relu");
  const size_t width = task.actor.outputs();
  require(task.critic.inputs() >= task.actor.inputs() + width && task.critic.outputs() == 1,
          "the critic must take the actor's inputs and an action, and give one value");
  require(policy_delay >= 1, "policy_delay must be at least 1");
  task.population = checked_population(2 * task.trained_size(), parameters, first, second);
  const size_t members = task.population.members;
  task.transitions = checked_transitions(members, task.critic.inputs() - width, width, features,
                                         next_features, actions, outcomes);
  task.steps = checked(steps, "optimiser_steps", {members, Td3Task::kOptimised});
  task.noise = checked(noise, "noise", {task.transitions.updates, task.transitions.batch, width});
  task.first_update = first_update;
  task.policy_delay = policy_delay;
  task.settings = checked(settings, "settings", {members, Td3Task::kSettings});
  task.metrics = checked(totals, "totals", {members, Td3Task::kMetrics});
  launch<Td3Runner>(task, members, threads);
}

void dqn(const Sizes& sizes, bool normalises_layers, bool is_double, bool duelling, size_t atoms,
         double lowest_return, double highest_return, Output parameters, Output first, Output second,
         Array<int64_t> steps, Input features, Input next_features, Input actions, Input outcomes,
         Input next_mask, Input weights, size_t first_update, size_t target_period, Input settings,
         Output errors, Output totals, size_t threads) {
  DqnTask task{};
  task.mlp = checked_mlp(sizes, "relu", normalises_layers);
  require(atoms >= 1 && task.mlp.outputs() % atoms == 0 && task.mlp.outputs() / atoms > duelling,
          "the network must give the atoms of each action, and with duelling those of the state");
  require(target_period >= 1, "target_period must be at least 1");
  task.heads = {
      task.mlp.outputs() / atoms - duelling, duelling, {atoms, float(lowest_return), float(highest_return)}};
  task.is_double = is_double;
  task.population = checked_population(2 * task.mlp.size(), parameters, first, second);
  const size_t members = task.population.members, feature_width = extent(features, 3);
  require(feature_width >= task.mlp.inputs(), "the features must hold the network's inputs");
  task.transitions =
      checked_transitions(members, feature_width, 1, features, next_features, actions, outcomes);
  const size_t updates = task.transitions.updates, batch = task.transitions.batch;
  task.steps = checked(steps, "optimiser_steps", {members, 1});
  task.mask_width = extent(next_mask, 3) ? task.heads.actions : 0;
  task.next_mask = checked(next_mask, "next_mask", {members, updates, batch, task.mask_width});
  task.weights = checked(weights, "weights", {members, updates, batch});
  task.first_update = first_update;
  task.target_period = target_period;
  task.settings = checked(settings, "settings", {members, DqnTask::kSettings});
  task.errors = checked(errors, "errors", {members, updates, batch});
  task.metrics = checked(totals, "totals", {members, DqnTask::kMetrics});
  launch<DqnRunner>(task, members, threads);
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
// None is an array with no axes, which `checked` refuses wherever one is needed.
template <class Function, class... Names>
void define(nb::module_& module, const char* name, Function function, Names... arguments) {
  module.def(name, function, nb::arg(arguments).noconvert().none()...);
}

// The same for a kernel whose first argument is an `ActorCriticTask`. Python gives its fields.
template <class... Own, class... Names>
void define_actor_critic(nb::module_& module, const char* name,
                         void (*kernel)(const ActorCriticTask&, Own...), Names... arguments) {
  auto function = [kernel](const Sizes& actor, const Sizes& critic, const std::string& activation,
                           const Sizes& categories, const std::string& memory, const Sizes& memory_sizes,
                           size_t sequence_steps, Input states, Array<const bool> starts, Output parameters,
                           Output first, Output second, Array<int64_t> steps, Input features,
                           Input critic_features, Input actions, Input masks, Input samples,
                           Array<const uint32_t> order, size_t minibatch, Own... own) {
    ActorCriticTask task{};
    task.actor = checked_mlp(actor, activation);
    task.critic = checked_mlp(critic, activation);
    task.categories = categories;
    require(task.critic.outputs() == 1, "the critic must give one value");
    for (size_t size : categories)
      require(size >= 1 && size <= kLargestSize, "a choice's size is out of range");
    require(task.logits() <= task.actor.outputs(), "the actor must give one logit per category");
    if (memory != "none") task.memory = checked_memory(memory, memory_sizes);
    const size_t remembered = task.memory.units;
    require(task.actor.inputs() >= remembered + task.memory.inputs && task.critic.inputs() >= remembered,
            "the networks must take the memory's outputs, and the actor its inputs too");
    task.population =
        checked_population(task.memory_offset() + task.memory.size(), parameters, first, second);
    const size_t members = task.population.members, count = task.count = extent(features, 1);
    require(minibatch >= 1, "minibatch must be at least 1");
    task.steps = checked(steps, "optimiser_steps", {members});
    task.epochs = extent(order, 1);
    task.minibatch = std::min(minibatch, count);
    task.sequence_steps = remembered ? sequence_steps : 1;
    require(task.sequence_steps >= 1 && count % task.sequence_steps == 0 &&
                task.minibatch % task.sequence_steps == 0,
            "the samples and a minibatch must be whole sequences");
    if (remembered) {
      task.states = checked(states, "states", {members, count, task.memory.width()});
      task.starts = checked_starts(starts, {members, count});
    }
    task.feature_width = extent(features, 2);
    require(task.feature_width >= task.actor.inputs() - remembered, "features must hold the actor's inputs");
    task.features = checked(features, "features", {members, count, task.feature_width});
    task.critic_features =
        checked(critic_features, "critic_features", {members, count, task.critic.inputs() - remembered});
    task.actions = checked(actions, "actions", {members, count, task.action_width()});
    task.masks = masks.is_valid() ? checked(masks, "masks", {members, count, task.logits()}) : nullptr;
    task.samples = checked(samples, "samples", {members, count, ActorCriticTask::kSampleWidth});
    task.order = checked(order, "order", {members, task.epochs, count});
    require(order.size() == 0 || *std::max_element(task.order, task.order + order.size()) < count,
            "order has an index out of range");
    kernel(task, own...);
  };
  define(module, name, function, "actor", "critic", "activation", "categories", "memory", "memory_sizes",
         "sequence_steps", "states", "starts", "parameters", "first_moments", "second_moments",
         "optimiser_steps", "features", "critic_features", "actions", "masks", "samples", "order",
         "minibatch", arguments...);
}

}  // namespace
}  // namespace corral

#define CORRAL_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

CORRAL_DEFINE_MODULE(CORRAL_MODULE, module) {
  corral::define(module, "forward", &corral::forward, "sizes", "activation", "normalises_layers",
                 "parameters", "members", "features", "outputs", "threads");
  corral::define(module, "remember", &corral::remember, "kind", "sizes", "parameters", "members", "features",
                 "starts", "first_states", "states", "inputs", "threads");
  corral::define_actor_critic(module, "ppo", &corral::ppo, "adapted_rate", "old_normals", "mirror_sources",
                              "mirror_signs", "mirror_offsets", "settings", "adam_epsilon", "clips_apart",
                              "steps_deviations", "adapts_at_once", "holds_actor", "totals", "threads");
  corral::define_actor_critic(module, "imitate", &corral::imitate, "is_bounded", "settings", "totals",
                              "threads");
  corral::define(module, "sac", &corral::sac, "actor", "critic", "activation", "normalises_layers",
                 "value_limit", "parameters", "first_moments", "second_moments", "optimiser_steps", "targets",
                 "features", "next_features", "actions", "outcomes", "noise", "next_noise", "first_update",
                 "policy_delay", "settings", "totals", "threads");
  corral::define(module, "td3", &corral::td3, "actor", "critic", "parameters", "first_moments",
                 "second_moments", "optimiser_steps", "features", "next_features", "actions", "outcomes",
                 "noise", "first_update", "policy_delay", "settings", "totals", "threads");
  corral::define(module, "dqn", &corral::dqn, "sizes", "normalises_layers", "is_double", "duelling", "atoms",
                 "lowest_return", "highest_return", "parameters", "first_moments", "second_moments",
                 "optimiser_steps", "features", "next_features", "actions", "outcomes", "next_mask",
                 "weights", "first_update", "target_period", "settings", "errors", "totals", "threads");
  module.def("instruction_sets", &corral::instruction_sets);
}
