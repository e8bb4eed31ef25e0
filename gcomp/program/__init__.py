"""The model IR: typed SSA programs, their derivatives and the passes over them. Nothing here imports
torch."""
