"""Builds envs and steps them, singly or as one batched simulator."""
