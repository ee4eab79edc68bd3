"""Hopper: wgmma, TMA and clusters."""
