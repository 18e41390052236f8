"""What a policy is, and how it acts. Only `policy.torch` imports torch, so a plain MLP acts without it.

Shapes use P for members, N for a member's envs, T for a fragment's steps, B for a batch, and F for features.
"""
