"""Each function here is named after a fault, and gives the trainer's parts with that mistake made in them."""
