"""`moe`: a mixture of experts, from the choices that a router has made."""
