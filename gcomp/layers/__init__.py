"""The layers. Each module holds a type rule and a meaning in the algebra, and is found by being here."""
