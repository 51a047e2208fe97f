"""What `pelton finetune` does: LoRA on a decoder's answers, or a classifier on top of an encoder."""
