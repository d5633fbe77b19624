"""Checks that this installation's backends and training engines compute correct results."""
