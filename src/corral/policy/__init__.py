"""What acting needs without torch.

Shapes use P for members, N for a member's envs, T for a fragment's steps, and F for features.
"""
