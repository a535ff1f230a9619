"""The training methods. Each subpackage implements `TrainingMethod`, and the modules here hold what they share."""
