# The assembly that the released code computes, in which no convolution has any effect.
_base_ = "ocim_leave_o.py"

model = dict(head=dict(released=True))
