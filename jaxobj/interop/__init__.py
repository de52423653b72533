"""Objectives for XGBoost, LightGBM and CatBoost. Each library is imported on first use."""

from jaxobj.interop.catboost import CatBoostAdapter, train_catboost
from jaxobj.interop.lightgbm import LightGBMAdapter, train_lightgbm
from jaxobj.interop.xgboost import XGBoostAdapter, train_xgboost

__all__ = [
    "CatBoostAdapter",
    "LightGBMAdapter",
    "XGBoostAdapter",
    "train_catboost",
    "train_lightgbm",
    "train_xgboost",
]
