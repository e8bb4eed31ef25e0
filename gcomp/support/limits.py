"""Size limits of a spec. They are well above real use, and bound the time that rejecting a spec takes."""

FILE_BYTES = 256 * 1024
# Nesting depth of brackets, braces, unary minus and block calls
NESTING = 64
REPEATS = 1000
# Layers of one model, and expressions evaluated in one spec, once blocks and repeats are expanded
LAYERS = 10_000
EVALUATIONS = 200_000
# Tensors in the state of one model
WEIGHTS = 50_000
MAGNITUDE = 1e18
DEGREE = 16
WIDTH = 65_536
SUMMANDS = 64
# A kernel's side, a stride, a padding or a dilation
WINDOW = 32
# The taps of a stencil, and these times the components of a source and a target field
TAPS = 1024
FILTER = 2**21
# A declared side of a grid, and the product of the strides along one path
GRID = 2**20
INDEX = 2**24
# Preparing an index for a gather takes time and memory for each value, so past this `embed` calls torch.
SORTED_INDEX = 1024
# Functions in a radial basis
BASIS = 256
# Knots of a tabulated radial network
KNOTS = 65_536

# Added to each variance that a normalisation divides by
NORM_EPSILON = 1e-5

# The default bound on the workspaces of one call on a GPU, and on the radial weights that are saved
WORKSPACE_BYTES = 2**30
