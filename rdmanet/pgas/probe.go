package pgas

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// maxExchanges is the most ranks that one is telling or probing at a time.
const maxExchanges = 128

var (
	errGone       = errors.New("nobody listens at its port")
	errHostSilent = fmt.Errorf("%w, nor does its host", errSilent)
)

// isOwnFault reports whether an error says nothing about the other rank.
func isOwnFault(err error) bool {
	return slices.ContainsFunc([]error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.EADDRNOTAVAIL},
		func(own error) bool { return errors.Is(err, own) })
}

func isGone(err error) bool {
	const refusedOnWindows = syscall.Errno(10061)
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, refusedOnWindows) ||
		errors.Is(err, ErrRefused) && !errors.Is(err, errLater) // by whoever has the port now, or as cut off
}

// probe returns nil if a rank answers, or an error as exchange does.
func (g *Group) probe(ctx context.Context, rank Rank, patience time.Duration) error {
	_, err := g.exchange(ctx, rank, toProbe, message.Notice{}, patience)
	return err
}

// exchange sends a notice on a connection of its own, which waits for no room and
// behind no data. Its error is errLater, errGone, errSilent, or that of ctx or the group.
func (g *Group) exchange(ctx context.Context, rank Rank, p purpose, n message.Notice, patience time.Duration) (message.Notice, error) {
	if g.losses.isGone(rank) {
		return message.Notice{}, errGone
	}
	reply, err := g.exchangeAt(ctx, g.roster.address(rank), greeting{Purpose: p, To: rank}, n, patience)
	if errors.Is(err, errGone) {
		g.losses.noteGone(rank)
	}
	return reply, err
}

func (g *Group) exchangeAt(ctx context.Context, at netip.AddrPort, hello greeting, n message.Notice, patience time.Duration) (message.Notice, error) {
	hello.Group = g.id
	for pause := backOff(0); ; {
		reply, err := g.tryExchange(ctx, at, hello, n, patience)
		if !isOwnFault(err) {
			return reply, err
		}
		if err := pause.sleep(ctx, &g.settings); err != nil {
			return reply, err
		}
	}
}

// tryExchange also returns the errors that are this rank's own fault.
func (g *Group) tryExchange(parent context.Context, at netip.AddrPort, hello greeting, n message.Notice, patience time.Duration) (reply message.Notice, err error) {
	ctx, cancel := withPatience(parent, patience)
	defer cancel()
	silence := errHostSilent
	for pause := backOff(0); ; _ = pause.sleep(ctx, &g.settings) {
		c, err := dialPlain(ctx, at.String())
		if err == nil {
			silence = errSilent
			_, reply, err = g.knock(ctx, c, hello, n)
			_ = c.Close()
		}
		switch {
		case g.ctx.Err() != nil:
			return reply, g.closedError()
		case parent.Err() != nil:
			return reply, parent.Err()
		case err == nil, errors.Is(err, errLater), isOwnFault(err):
			return reply, err
		case isGone(err):
			return reply, errGone
		case ctx.Err() != nil:
			return reply, silence
		}
	}
}
