"""Records a call as a straight line of PyTorch functions, fuses some of them, and runs the rest as they were."""
