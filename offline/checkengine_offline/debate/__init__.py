"""The paper's task, which every run begins with: the model argues for right and wrong answers."""
