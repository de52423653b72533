"""jaxobj, XGBoost, LightGBM, CatBoost and scikit-learn on real tables."""
