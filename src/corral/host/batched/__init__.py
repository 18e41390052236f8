"""Steps one batched simulator, in any convention."""
