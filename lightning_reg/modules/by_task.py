"""The module for each task."""

from lightning_reg.modules.base import LitModule
from lightning_reg.modules.classifier import LitClassifier
from lightning_reg.modules.language_model import LitLanguageModel
from lightning_reg.modules.regressor import LitRegressor

MODULES: dict[str, type[LitModule]] = {
    module.task_class.name: module for module in (LitClassifier, LitRegressor, LitLanguageModel)
}
