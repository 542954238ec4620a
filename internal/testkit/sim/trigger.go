package sim

import (
	"slices"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
)

// Call is a method that can fail. Ranging over CallKinds gives them all.
type Call uint8

// The calls.
const (
	Resolve Call = iota
	Listen
	Accept // a failure loses the listener
	Create
	Register
	Establish
	PostSends
	PostReceives
	CallKinds

	// workRequest stands for one request on a send queue.
	workRequest = CallKinds
)

func (c Call) String() string {
	return [...]string{
		"Resolve", "Listen", "Accept", "Create", "Register", "Establish", "PostSends", "PostReceives", "work request",
	}[c]
}

// trigger is an error or a fault that waits for its moment.
type trigger struct {
	call  Call
	count int // of such calls on the device, at that moment
	fault Fault
	err   error
}

// FailCall makes the nth such call from now, counted from 1, do nothing and
// return a reason with the code.
func (d *Device) FailCall(call Call, nth int, code reason.Code) {
	d.plant(trigger{call: call, count: nth, err: reason.Wrap(code, call.String(), ErrInjected)})
}

// BreakAtCall breaks the link on which the nth such call from now is made, as
// the call begins. At Listen and Accept it breaks all links of the device.
func (d *Device) BreakAtCall(call Call, nth int, f Fault) {
	d.plant(trigger{call: call, count: nth, fault: f})
}

// BreakAfter lets the device post that many more work requests, and breaks the
// link of the next one just before it would be delivered.
func (d *Device) BreakAfter(requests int, f Fault) {
	d.plant(trigger{call: workRequest, count: requests + 1, fault: f})
}

// Disarm cancels the failures and breaks whose moment has not come, and returns
// how many there were.
func (d *Device) Disarm() int {
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	left := len(d.triggers)
	d.triggers = nil
	return left
}

func (d *Device) plant(t trigger) {
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	if t.call == workRequest {
		t.count += d.counts.Requests
	} else {
		t.count += d.counts.Calls[t.call]
	}
	d.triggers = append(d.triggers, t)
}

// due takes the first trigger for this moment, or returns the zero value.
func (d *Device) due(call Call, count int) trigger {
	i := slices.IndexFunc(d.triggers, func(t trigger) bool { return t.call == call && t.count == count })
	if i < 0 {
		return trigger{}
	}
	t := d.triggers[i]
	d.triggers = slices.Delete(d.triggers, i, i+1)
	return t
}

// called counts a call, on q if that is not nil, and returns the error it is to have.
func (d *Device) called(call Call, q *queuePair) error {
	d.counts.Calls[call]++
	t := d.due(call, d.counts.Calls[call])
	switch {
	case t.fault == 0:
	case q == nil:
		d.suffer(t.fault)
	default:
		q.suffer(t.fault)
	}
	return t.err
}

// requested counts a work request, and returns the fault that it is to meet.
func (d *Device) requested(s *rc.Send) Fault {
	d.counts.Requests++
	if s.Signal {
		d.counts.Signalled++
	}
	if s.Inline {
		d.counts.Inline++
	}
	return d.due(workRequest, d.counts.Requests).fault
}
