"""The shipped configs, installed as fastk.configs."""
