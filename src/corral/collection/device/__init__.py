"""The loop in a batched simulator's worker: acting, stepping and learning, all on the simulator's device."""
