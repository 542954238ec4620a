package pgas

import "context"

// Arrivals returns how many children wait at the next barrier.
func (g *Group) Arrivals() int {
	missing := g.barrier.missing(g.barrier.passed.Load()+1, g.barrier.children())
	return len(g.barrier.children()) - len(missing)
}

// Occupy keeps the connection to a rank in use, as a long operation does.
func (g *Group) Occupy(r Rank) (release func()) {
	return must(g.peers.acquire(context.Background(), r)).release
}
