"""Knowledge distillation: training a small student to reproduce the embeddings and logits of a teacher."""
