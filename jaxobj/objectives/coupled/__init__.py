"""Objectives in which a row's loss depends on the margins of other rows."""
