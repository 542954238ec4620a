package suite

import (
	"fmt"

	"github.com/go-rdma/rdma/bench/internal/peer"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/verbsload"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/verbs"
)

// Within a tenth of perftest, as multiples of its rate.
const (
	latencyGoal   = 1 / 1.1
	bandwidthGoal = 0.9
)

// typedVerbs is the suite for package verbs, against perftest. Its baseline is a
// caller that polls for itself, which shows what a group costs.
func typedVerbs() (all []trial.Workload) {
	everyWay := []verbsload.Way{verbsload.Direct, verbsload.BlockingGroup, verbsload.PollingGroup}
	// add adds a workload for one caller and one for several, and returns the first.
	add := func(name trial.WorkloadName, title string, shape verbsload.Shape) *trial.Workload {
		first := len(all)
		all = append(all, onWays(name, title, shape, 1, everyWay...))
		if shape.Size <= bulk { // more would not fit the usual limit on locked memory
			const callers = 8
			name, title = name+trial.WorkloadName(fmt.Sprint("-x", callers)), fmt.Sprintf("%s, %d goroutines", title, callers)
			all = append(all, onWays(name, title, shape, callers, everyWay...))
		}
		return &all[first]
	}
	for _, size := range []settings.Size{small, 4 * settings.KiB, bulk, settings.MiB} {
		add(sized("write", size), fmt.Sprintf("%v write", size), verbsload.Write(size))
		addPeer(add(sized("read", size), fmt.Sprintf("%v read", size), verbsload.Read(size)), peer.ReadLatency(size), latencyGoal)
		addPeer(add(sized("send", size), fmt.Sprintf("%v send echo", size), verbsload.SendEcho(size)), peer.SendLatency(size), latencyGoal)

		echo := onWays(sized("write-echo", size), fmt.Sprintf("%v write echo", size), verbsload.WriteEcho(size), 1, verbsload.Direct)
		addPeer(&echo, peer.WriteLatency(size), latencyGoal)
		all = append(all, echo)
		if size > small {
			stream := onWays(sized("writes", size), fmt.Sprintf("%v writes one way", size), verbsload.WriteStream(size), 1, everyWay...)
			addPeer(&stream, peer.WriteBWOneWay(size), bandwidthGoal)
			all = append(all, stream)
		}
	}
	addPeer(add("fetch-add", "fetch-and-add", verbsload.Atomic(verbs.OpFetchAdd)), peer.FetchAddLatency(), latencyGoal)
	addPeer(add("compare-swap", "compare-and-swap", verbsload.Atomic(verbs.OpCompareSwap)), peer.CompareSwapLatency(), latencyGoal)
	return all
}

// onWays makes a workload whose subject and baseline is the first way.
func onWays(name trial.WorkloadName, title string, shape verbsload.Shape, callers uint, ways ...verbsload.Way) trial.Workload {
	w := trial.Workload{Name: "verbs-" + name, Title: "verbs " + title, Size: shape.Size, Messages: shape.Messages, Target: goals{}.target}
	for _, way := range ways {
		w.Contenders = append(w.Contenders, shape.On(way, callers))
	}
	w.Subjects, w.Baseline = []trial.ContenderName{w.Contenders[0].Name}, w.Contenders[0].Name
	return w
}
