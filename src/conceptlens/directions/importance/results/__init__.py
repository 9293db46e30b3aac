"""The results of the importance measures. They open without PyTorch."""
