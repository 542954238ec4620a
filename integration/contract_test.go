package integration

import (
	"errors"
	"net"
	"slices"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/rdmanet"
)

// A rule tests one thing that Go's stacks expect of a connection, with both ends
// in this process.
type rule func(*testing.T, way)

// streamRules hold for a TCP connection on Linux, and so for every way.
var streamRules = []rule{
	passesNettest,

	addressesAreTCPAddrs,
	filesAndBuffersReachTheStream,
	socketOptionsAreAccepted,
	hasTheMethodsOfTCPsTypes,
	isNotMistakenForTLS,
	closeWriteEndsOneDirection,
	closeReadEndsReading,
	readFromAndWriteToCopyEverything,
	readFromOutlastsThePeer,

	endOfStreamFollowsEveryByte,
	abortedStreamEndsInAReset,
	writeToAClosedPeerFails,
	deadlineErrorsAreTemporaryTimeouts,
	callsAfterCloseFailWithErrClosed,

	interruptedWriteCountsExactly,
	concurrentWritesDoNotInterleave,
	headersAndBodiesArriveWithoutAFlush,
	pastDeadlineAbortsAReadAndLosesNothing,
	pastDeadlineWakesABlockedWrite,
	expiredDeadlineFailsReadyCallsHarmlessly,
	emptyCallsDoNothing,
	bothSidesMayWriteBeforeReading,
	batchOfMegabytesNeedsNoReader,

	closeDoesNotWaitForTheReader,
	closeWakesBlockedCalls,
	closeMayRaceWithAnyCall,
	closeIgnoresAnExpiredDeadline,
	firstWriteAfterThePeersCloseSucceeds,
	listenerCloseFreesThePortAndSparesConns,
	droppedConnIsCollected,
}

// setUpRules are those of package net for listening and dialing. What becomes of a
// connection afterwards has no part in them.
var setUpRules = []rule{
	listenerHasADeadline,
	acceptOutlastsFailingClients,
	acceptKeepsTheOrderThroughADeadline,
	listenerCloseWakesEveryAccept,
	listenerCloseEndsUnacceptedConns,
	droppedListenerIsCollected,

	connOutlivesTheDialContext,
	addressFormsWorkAsInPackageNet,
	wrongAddressesFailAsInPackageNet,
	refusedDialFailsAsInPackageNet,
	endedContextFailsAsInPackageNet,
	portInUseFailsAsInPackageNet,
}

// rulesFor adds to the rules of TCP those that only a connection of ours keeps.
func rulesFor(n way) []rule {
	rules := slices.Concat(streamRules, rawRules)
	if n.stage == asMade || n.stage == notYetBusy {
		rules = append(rules, setUpRules...)
	}
	if n.link != rdmanet.TCP {
		rules = append(rules, lifelineIsOutOfReach, plainPeerGivesTheSameType)
	}
	if n.hasHadALink() {
		rules = append(rules, resetIsLasting)
	}
	if n.isOnALink() {
		rules = append(rules, closeWithUnreadInputKeepsTheResponse, unreadInputInARingDrawsNoReset, readFromAFileThatJustFillsTheRing)
	}
	// The simulated device allocates as it works, and so does the search for a link.
	if n.Name != "sim" && !n.plainPeer && (n.stage == asMade || n.stage == upgraded) {
		rules = append(rules, steadyCallsDoNotAllocate)
	}
	return rules
}

func TestContract(t *testing.T) { onEveryWay(t, runContract) }

func TestRDMAContract(t *testing.T) { onRDMAWays(t, runContract) }

func runContract(t *testing.T, n way) { runRules(t, n, rulesFor(n)...) }

func runRules(t *testing.T, n way, rules ...rule) {
	t.Helper()
	for _, check := range n.share(rules) {
		t.Run(nameOf(check), func(t *testing.T) {
			leak.Check(t)
			check(t, n)
		})
	}
}

func passesNettest(t *testing.T, n way) {
	l := n.Listener(t)
	// This runs inside nettest's subtests, so it must not end t.
	nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
		if client, err = n.Dial(t.Context(), "tcp", l.Addr().String()); err != nil {
			return nil, nil, nil, err
		}
		if server, err = l.Accept(); err != nil {
			return nil, nil, nil, errors.Join(err, client.Close())
		}
		stop = func() { _, _ = client.Close(), server.Close() }
		if err := n.prepare(client, server); err != nil {
			stop()
			return nil, nil, nil, err
		}
		return client, server, stop, nil
	})
}
