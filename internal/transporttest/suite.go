// Package transporttest is the one suite that every transport must pass, against
// its real server. Only tests import it.
package transporttest

import (
	"testing"

	"github.com/pgmill/pgmill/transport"
)

// Subject is a transport under test.
type Subject struct {
	// Transport is its built-in or registered name. The suite starts copies of the
	// test binary, so it must be registered before testenv.Main is called.
	Transport string
	// Variables, if set, returns the PGMILL_* variables that it needs.
	Variables func(w *World) []string
	// DropsUnrouted says that it keeps no message of a topic that nobody has subscribed to.
	DropsUnrouted bool
}

// Run runs the suite.
func Run(t *testing.T, s Subject) {
	cases := map[string]func(*testing.T, *World){
		"OnlyCommittedMessagesArrive":                       onlyCommittedMessagesArrive,
		"DuplicatesAreAppliedOnce":                          duplicatesAreAppliedOnce,
		"AnyPayloadIDAndMetadataArriveUnchanged":            anyPayloadIDAndMetadataArriveUnchanged,
		"HandlerRunsInThePublishersTrace":                   handlerRunsInThePublishersTrace,
		"DelayedMessageWaitsAndHoldsNothingBack":            delayedMessageWaitsAndHoldsNothingBack,
		"EveryReplicaWorksAtOnce":                           everyReplicaWorksAtOnce,
		"OrderPerKeyHoldsAcrossTopicsRetriesAndReplicas":    orderPerKeyHoldsAcrossTopicsRetriesAndReplicas,
		"OrderPerKeyHoldsThroughKills":                      orderPerKeyHoldsThroughKills,
		"FailingHandlerIsRetriedAndHoldsBackOnlyItsKey":     failingHandlerIsRetriedAndHoldsBackOnlyItsKey,
		"OtherKeysPassADeepBacklog":                         otherKeysPassADeepBacklog,
		"AttemptsSurviveARestart":                           attemptsSurviveARestart,
		"MessageThatKillsItsProcessEndsAsTheOnlyDeadLetter": messageThatKillsItsProcessEndsAsTheOnlyDeadLetter,
		"DeadLettersAreListedReplayedAndDiscarded":          deadLettersAreListedReplayedAndDiscarded,
		"ShutdownLetsARunningHandlerFinish":                 shutdownLetsARunningHandlerFinish,
		"ShutdownInMidHandlerUsesNoAttempt":                 shutdownInMidHandlerUsesNoAttempt,
		"HandlersOfANewReplicaGetEveryMessage":              handlersOfANewReplicaGetEveryMessage,
	}
	if s.Transport != transport.Local {
		cases["TwoServicesEachGetEveryMessage"] = twoServicesEachGetEveryMessage
	}
	if !s.DropsUnrouted {
		cases["UnroutedMessagesGoToTheirFirstSubscriberInOrder"] = unroutedMessagesGoToTheirFirstSubscriberInOrder
	}
	for name, test := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, NewWorld(t, s))
		})
	}
}
