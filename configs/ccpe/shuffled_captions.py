# The control for whether captions help: each crop gets another crop's.
_base_ = "ocim_leave_o.py"

shuffle_captions = True
