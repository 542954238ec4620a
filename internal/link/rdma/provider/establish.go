package provider

import (
	"context"
	"fmt"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// mostRetries is the largest retry count that the wire can carry.
const mostRetries = 7

// deepest bounds the reads and atomics under way, for which a card sets memory aside.
var deepest = verbs.ReadDepth{Initiator: 16, Responder: 16}

// tune applies the operator's settings to the ID.
func (qp *queuePair) tune() error {
	if timeout := qp.options.AckTimeout; timeout > 0 {
		// Older kernels lack the option. The link's watchdog does not need it.
		_ = qp.id.SetAckTimeout(timeout)
	}
	return setTypeOfService(qp.id, qp.options)
}

func setTypeOfService(id *verbs.ID, o rc.Options) error {
	if o.TypeOfService == 0 {
		return nil
	}
	if err := id.SetTypeOfService(o.TypeOfService); err != nil {
		return explain("setting the type of service", err, reason.SetupFailed)
	}
	return nil
}

func (qp *queuePair) Establish(ctx context.Context, intro []byte) error {
	send, depth := qp.id.Connect, deepest.Min(qp.limits.ReadDepth)
	if qp.incoming {
		send, depth = qp.id.Accept, depth.Min(qp.offered)
	}
	err := send(verbs.ConnectConfig{
		PrivateData: greeting{version: version, loopback: qp.loopback, intro: intro}.bytes(),
		Retries:     mostRetries, NotReadyRetries: mostRetries, Depth: depth,
	})
	switch {
	case err != nil && qp.hasFailed():
		return qp.err
	case err != nil:
		qp.Reject(reason.SetupFailed)
		return explain(fmt.Sprintf("connecting to %v", qp.remote), err, reason.SetupFailed)
	}
	qp.answered = true
	e, err := qp.await(ctx, verbs.EventEstablished)
	if err != nil || qp.incoming {
		return err
	}
	switch g, ours := parseGreeting(e.PrivateData); {
	case !ours:
		return reason.New(reason.PlainPeer, "another program has the peer's RDMA port")
	case g.version != version:
		return otherVersion(g)
	}
	return nil
}

func (qp *queuePair) Intro() []byte { return qp.intro }

func (qp *queuePair) Reject(code reason.Code) {
	if qp.incoming && !qp.answered {
		qp.answered = true
		reject(qp.id, code)
	}
}

// await waits for the next step of set-up. A step that came before a failure counts.
func (qp *queuePair) await(ctx context.Context, step verbs.EventType) (verbs.Event, error) {
	select {
	case e := <-qp.steps:
		return e, nil
	case <-qp.failed:
	case <-ctx.Done():
	}
	switch {
	case len(qp.steps) > 0:
		return <-qp.steps, nil
	case qp.hasFailed():
		return verbs.Event{}, qp.err
	}
	return verbs.Event{}, reason.Wrap(reason.NoAnswer, fmt.Sprintf("waiting for %q", step), ctx.Err())
}

func (qp *queuePair) handle(e verbs.Event) {
	switch e.Type {
	case verbs.EventAddrResolved, verbs.EventRouteResolved, verbs.EventEstablished:
		qp.established.Store(e.Type == verbs.EventEstablished)
		select {
		case qp.steps <- e:
		default: // each step is awaited before the next begins
		}
		return
	}
	if why := explainEvent(e); why != nil {
		qp.fail(why)
	}
}
