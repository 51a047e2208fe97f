"""The backend of `torch.compile(model, backend="pelton")`. Only its entry point can be imported without PyTorch."""
