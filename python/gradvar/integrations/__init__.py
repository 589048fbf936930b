"""Callbacks for trainers. Each framework is imported only by the module that has its name."""
