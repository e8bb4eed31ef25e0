"""The operation IR: what each operation computes, and its derivatives. Independent of groups and targets."""
