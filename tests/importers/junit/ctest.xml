<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="(empty)"
	tests="6"
	failures="2"
	disabled="1"
	skipped="2"
	hostname=""
	time="0"
	timestamp="2026-12-25T21:57:19"
	>
	<testcase name="gemm.square" classname="gemm.square" time="0.103987" status="run">
		<system-out></system-out>
	</testcase>
	<testcase name="wrong" classname="wrong" time="0.00383851" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="slow" classname="slow" time="0.203336" status="fail">
		<failure message=""/>
		<system-out></system-out>
	</testcase>
	<testcase name="old" classname="old" time="0" status="disabled">
		<system-out>Disabled</system-out>
	</testcase>
	<testcase name="fp8" classname="fp8" time="0.00291121" status="notrun">
		<skipped message="SKIP_RETURN_CODE=77"/>
		<system-out></system-out>
	</testcase>
	<testcase name="absent" classname="absent" time="0" status="notrun">
		<skipped message="Unable to find executable"/>
		<system-out>Unable to find executable: no-such-program</system-out>
	</testcase>
</testsuite>
