"""A model as an XGBoost booster."""
