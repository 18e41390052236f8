"""Learning from games of several agents: each seat's own moves, a learner for each group, and the league."""
